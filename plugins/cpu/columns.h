// Boxes stored as one array for each field, from which vectors are loaded.
#pragma once

#include "core/arena.h"
#include "core/oriented.h"

namespace prae::cpu {

template <class AnyBox>
struct Columns;

using BoxColumns = Columns<Box>;

template <>
struct Columns<Box> {
  float *x1, *y1, *x2, *y2;

  PRAE_INLINE Columns(Arena& arena, i64 count)
      : x1(arena.allocate<float>(count)),
        y1(arena.allocate<float>(count)),
        x2(arena.allocate<float>(count)),
        y2(arena.allocate<float>(count)) {}

  // A box of `read(column)` for each column.
  template <class F, class Read>
  PRAE_INLINE BoxOf<F> map(const Read& read) const {
    return {read(x1), read(y1), read(x2), read(y2)};
  }
  template <class F, class Write>
  PRAE_INLINE void write_each(const BoxOf<F>& box, const Write& write) const {
    write(x1, box.x1), write(y1, box.y1), write(x2, box.x2), write(y2, box.y2);
  }

  PRAE_INLINE Box get(int n) const { return {x1[n], y1[n], x2[n], y2[n]}; }
  PRAE_INLINE void set(int n, const Box& box) const {
    x1[n] = box.x1, y1[n] = box.y1, x2[n] = box.x2, y2[n] = box.y2;
  }
};

template <>
struct Columns<OrientedBox> {
  float* data;
  i64 stride;

  // The padding keeps the columns of one box in different cache sets.
  PRAE_INLINE Columns(Arena& arena, i64 count)
      : data(arena.allocate<float>(8 * (count + 32))), stride((count + 15) / 16 * 16 | 16) {}

  template <class F, class Read>
  PRAE_INLINE OrientedBoxOf<F> map(const Read& read) const {
    return {read(at(0)), read(at(1)), read(at(2)), read(at(3)),
            read(at(4)), read(at(5)), read(at(6)), read(at(7))};
  }
  template <class F, class Write>
  PRAE_INLINE void write_each(const OrientedBoxOf<F>& box, const Write& write) const {
    write(at(0), box.x), write(at(1), box.y), write(at(2), box.width), write(at(3), box.height);
    write(at(4), box.angle), write(at(5), box.cos), write(at(6), box.sin);
    write(at(7), box.valid_area);
  }

  PRAE_INLINE OrientedBox get(int n) const {
    return {at(0)[n], at(1)[n], at(2)[n], at(3)[n], at(4)[n], at(5)[n], at(6)[n], at(7)[n]};
  }
  PRAE_INLINE void set(int n, const OrientedBox& box) const {
    const float values[] = {box.x,     box.y,   box.width, box.height,
                            box.angle, box.cos, box.sin,   box.valid_area};
    for (int column = 0; column < 8; ++column) at(column)[n] = values[column];
  }

 private:
  PRAE_INLINE float* at(int column) const { return data + column * stride; }
};

}  // namespace prae::cpu

"""Every native back end against the NumPy reference, and bit for bit against each other."""

import platform
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from tests import cases, merge_cases, reference
from tests.native.builds import QEMU, build_target
from tests.native.harness import Driver
from tests.real_heads import list_real_cases

CASES = cases.CASES | {f"merge-{name}": make for name, make in merge_cases.MERGE_CASES.items()}
CASES |= {f"random-{seed}": partial(cases.make_random_case, seed) for seed in range(60)}
CASES |= {
    f"random-merge-{seed}": partial(merge_cases.make_random_merge_case, seed) for seed in range(20)
}
CASES |= list_real_cases()

FLAGS = Path("/proc/cpuinfo").read_text().split() if platform.machine() == "x86_64" else []
SETS = ["baseline", *(name for name in ("avx2", "avx512vl") if name in FLAGS)]

# The emulator's time goes by the thread, so it gets few blocks.
ONE_BLOCK = {"spread_blocks": 1}
SMALL_BLOCKS = {"few_candidates": 128, "cluster_threads": 256, "spread_blocks": 4, "team_lanes": 4}
SPREAD = SMALL_BLOCKS | {
    "few_candidates": 1,
    "unsorted_candidates": 16,
    "spread_blocks": 8,
    "seed": 1,
}
ODD_SIZES = {"tile_anchors": 32, "select_threads": 512, "spread_threads": 64, "spread_blocks": 4}
ODD_SIZES |= {"team_lanes": 32}


TIERS = {"address": [pytest.mark.sanitizers], "aarch64": [pytest.mark.arm], "plain": []}


def on(name, variant, target, *prefix, options=None, **environment):
    return pytest.param(
        lambda: (Driver(*prefix, build_target(variant, target), **environment), options or {}),
        id=name,
        marks=[pytest.mark.gpu] if target == "gpu_driver" else TIERS[variant],
    )


BACK_ENDS = [
    *(
        on(f"{name}-{variant}", variant, "cpu_driver", PRAE_DEPLOY_SIMD=name.removesuffix("vl"))
        for name in SETS
        for variant in ("plain", "address")
    ),
    on("neon", "aarch64", "cpu_driver", *QEMU),
    on("emulated-one-block", "address", "emulated_driver", options=ONE_BLOCK),
    on("emulated-small-blocks", "address", "emulated_driver", options=SMALL_BLOCKS),
    on("emulated-spread", "address", "emulated_driver", options=SPREAD),
    on("emulated-aarch64", "aarch64", "emulated_driver", *QEMU, options=SPREAD),
    on("emulated-odd-sizes", "plain", "emulated_driver", options=ODD_SIZES),
    on("gpu", "plain", "gpu_driver"),
    on("gpu-odd-sizes", "plain", "gpu_driver", options=ODD_SIZES),
    on(
        "gpu-dependent-launch",
        "plain",
        "gpu_driver",
        options=SMALL_BLOCKS | {"dependent_launch": 1},
    ),
    on("gpu-spread", "plain", "gpu_driver", options=SPREAD),
]


@pytest.fixture(scope="module")
def release():
    """The CPU code as it is shipped."""
    with Driver(build_target("plain", "cpu_driver")) as driver:
        yield cache(lambda name: driver(*CASES[name]()))


@pytest.mark.parametrize("name", CASES)
def test_equals_the_reference(release, name):
    case = CASES[name]()
    expected = reference.p_nms if "weighted" in case.attributes else reference.cp_cluster
    cases.assert_same_rows(release(name), expected(*case))


@pytest.mark.parametrize("start", BACK_ENDS)
def test_gives_the_same_bits(release, start):
    driver, options = start()
    with driver:
        for name, make in CASES.items():
            for field, got, expected in zip(
                release(name)._fields, driver(*make(), **options), release(name), strict=True
            ):
                np.testing.assert_array_equal(got, expected, f"{field} of {name}")


@pytest.mark.sanitizers
def test_concurrent_calls_do_not_race(release):
    # ThreadSanitizer cannot map its shadow memory under some kernels' address randomisation.
    with Driver("setarch", "-R", build_target("thread", "cpu_driver")) as driver:
        for name in [name for name in CASES if name.startswith("random")][::4]:
            cases.assert_same_rows(driver(*CASES[name](), callers=3, threads=2), release(name))


@pytest.mark.parametrize(
    "start",
    [
        on("mock_cupy", "plain", "emulated_driver", options={"spread_blocks": 2}),
        on("emulated-address", "address", "emulated_driver", options=SPREAD),
        on("gpu", "plain", "gpu_driver"),
    ],
)
def test_channels_last_layouts_give_the_same_bits(start):
    driver, options = start()
    with driver, Driver(build_target("plain", "cpu_driver")) as cpu:
        for case, layout in cases.iter_feature_map_cases():
            for got, expected in zip(
                driver(*case, layout=layout, **options), cpu(*case), strict=True
            ):
                np.testing.assert_array_equal(got, expected)

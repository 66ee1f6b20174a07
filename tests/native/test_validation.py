"""Native code checks all that it is given: a seeded fuzz under AddressSanitizer and UBSan."""

import numpy as np
import pytest

from prae_deploy import PraeError, _native
from prae_deploy.spec import settings
from tests import cases, merge_cases
from tests.native.builds import build_target
from tests.native.harness import Driver

ODD_NUMBERS = [0, 1, 2, 3, 4, 5, 7, 16, 300, -1, -2, 0.5, 1e-30, 2**31, 2**63, 1e30, np.inf, np.nan]


def mutated(case, rng):
    attributes, inputs = dict(case.attributes), list(case.inputs)
    name, at = rng.choice(list(attributes)), rng.integers(len(inputs))
    values = np.atleast_1d(attributes[name]).astype(float)
    match rng.integers(9):
        case 0 | 1 | 2 | 3:
            values[rng.integers(len(values))] = rng.choice(ODD_NUMBERS)
            attributes[name] = values if len(values) > 1 else values[0]
        case 4:
            attributes[name] = np.resize(values, rng.choice([0, 2, 3, 8, 9, 200]))
        case 5:
            inputs.pop(at) if rng.integers(2) else inputs.append(inputs[at])
        case 6:
            inputs[at] = rng.choice([np.ravel, np.transpose, lambda x: x[None], np.isnan])(
                inputs[at]
            )
        case 7:
            axis = rng.integers(inputs[at].ndim)
            inputs[at] = inputs[at].take(range(rng.integers(inputs[at].shape[axis] + 1)), axis)
        case 8:
            noise = rng.bytes(inputs[at].nbytes)
            inputs[at] = np.frombuffer(noise, inputs[at].dtype).reshape(inputs[at].shape)
    return attributes, inputs


@pytest.mark.sanitizers
@pytest.mark.parametrize(("target", "runs"), [("cpu_driver", 2000), ("emulated_driver", 400)])
def test_a_spoiled_case_is_refused_or_gives_sound_rows(target, runs):
    rng, refused = np.random.default_rng(runs), 0
    seeds = [
        make(seed)
        for seed in range(20)
        for make in (cases.make_random_case, merge_cases.make_random_merge_case)
    ]
    seeds += [cases.make_random_case(seed, oriented=True) for seed in range(5)]
    with Driver(build_target("address", target)) as driver:
        for n in range(runs):
            try:
                rows = driver(
                    *mutated(seeds[n % len(seeds)], rng),
                    spread_blocks=2,
                    few_candidates=128,
                    cluster_threads=256,
                )
            except PraeError:
                refused += 1
                continue
            assert ((rows.scores >= 0) & (rows.scores <= 1)).all()
            assert (np.diff(rows.scores) <= 0).all()
            assert ((rows.scores > 0).sum(axis=1, keepdims=True) == rows.count).all()
    assert runs / 5 < refused < runs * 4 / 5


@pytest.mark.parametrize("case", [cases.make_random_case(0), merge_cases.make_random_merge_case(0)])
def test_every_attribute_is_required(case):
    node = _native.PNms if "weighted" in case.attributes else _native.CpCluster
    absent_from_format_1 = {"cell_offset", "weighs_boxes", "describes_clusters", "raise_scores"}
    absent_from_format_1.add("angle_coding")
    for missing in case.attributes.keys() - absent_from_format_1:
        with pytest.raises(PraeError, match=f"{missing} is missing"):
            node({name: value for name, value in case.attributes.items() if name != missing})


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("num_classes", settings.MAX_CLASSES),
        ("max_candidates", settings.MAX_CANDIDATES),
        ("max_detections", settings.MAX_CANDIDATES),
    ],
)
def test_python_and_native_limits_agree(name, limit):
    attributes = cases.make_xyxy_case([[0, 0, 1, 1]], [[1]]).attributes
    _native.CpCluster(attributes | {name: limit})
    with pytest.raises(PraeError, match=name):
        _native.CpCluster(attributes | {name: limit + 1})

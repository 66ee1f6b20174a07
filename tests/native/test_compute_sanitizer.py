import pytest

from tests import cases, merge_cases, reference
from tests.native.builds import build_target
from tests.native.harness import Driver


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    # Its report goes to the error output, since the driver answers on the standard one.
    options = f"--tool={tool}", "--error-exitcode=1", "--log-file=/dev/stderr"
    with Driver("compute-sanitizer", *options, build_target("plain", "gpu_driver")) as driver:
        for seed in range(12):
            case = (
                cases.make_random_case(seed) if seed < 6 else cases.make_scene_case(400 + seed, 9)
            )
            merge = merge_cases.make_random_merge_case(seed)
            actual = driver(
                *case,
                unsorted_candidates=(16, 256)[seed % 2],
                few_candidates=(1, 16, 256)[seed % 3],
                spread_blocks=8,
                cluster_threads=1024,
            )
            cases.assert_same_rows(actual, reference.cp_cluster(*case))
            cases.assert_same_rows(driver(*merge), reference.p_nms(*merge))

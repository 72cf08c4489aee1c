import pytest

from comparison.judge import worse
from comparison.runs import run
from comparison.scenario import FAULTS, Scenario, draw

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster"), pytest.mark.timeout(600)]

IN_CI, BEFORE_A_RELEASE = len(FAULTS), 100
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.release] * (seed >= IN_CI))
    for seed in range(IN_CI + BEFORE_A_RELEASE)
]


def compare(folder, scenario, release=None):
    alone = run(folder / "alone", scenario, "alone")
    return worse(scenario, alone, run(folder / "package", scenario, "package", release))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_is_no_worse_off_than_in_tune_alone(tmp_path, seed):
    assert compare(tmp_path, draw(seed)) == [], draw(seed)


@pytest.mark.parametrize(
    ("scenario", "finding"),
    [
        (Scenario("killed worker", max_failures=1), "it resumes from an older checkpoint"),
        *(
            pytest.param(*case, marks=pytest.mark.release)
            for case in [
                (Scenario("exception"), "on_checkpoint gets another result"),
                (Scenario("lasting refusal"), "the failure never shows"),
                (Scenario("full temporary directory", kind="report", step=1), "trial 0 fails"),
                (Scenario("SIGTERM"), "the exit status is -6"),
            ]
        ),
    ],
    ids=lambda value: getattr(value, "fault", ""),
)
def test_the_comparison_finds_the_faults_of_release_4(tmp_path, release, scenario, finding):
    assert finding in "\n".join(compare(tmp_path, scenario, release(4)))

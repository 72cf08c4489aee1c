import pytest

from support.kills import round_with_the_pack

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [100, 101, 104])
def test_killed_at_a_random_moment(ray_cluster, tmp_path, seed):
    round_with_the_pack(tmp_path, seed)


@pytest.mark.parametrize("seed", [102, 103])
def test_killed_at_a_random_moment_with_a_mirror(ray_cluster, tmp_path, bucket, seed):
    round_with_the_pack(tmp_path, seed, f"{bucket.uri}/models")
    assert len(bucket.generations()) == 1

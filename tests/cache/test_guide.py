import pytest

from tests.helpers import everyone, joined
from tests.test_docs import on_cpus, run_page


@pytest.mark.ranks(2, backends=["gloo"])
def test_validation_gets_its_own_samples(process, tmp_path):
    with on_cpus() as monkeypatch:
        *_, names = run_page("docs/cache.md", tmp_path, monkeypatch)
    validated_on = [batch[0].tolist() for batch in joined(everyone(names["validated_on"]))]
    assert validated_on == [names["featurize"](chain).tolist() for chain in ("8uvw_A", "9xyz_A")]
    assert names["cache"].stats().entries == 1

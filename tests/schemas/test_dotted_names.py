import pytest

from hoplens_schemas.errors import InputError
from hoplens_schemas.site import load_site

SITE = """
[services.llama-3]
endpoints = ":8000"
[services.{llama}]
endpoints = ":8001"
[services.{llama}.objectives]
ttft_ms = 500
[nodes.{node}]
addresses = "10.0.2.5"
[taps.{tap}]
clock_offset_s = 1
"""
NAMES = {"llama": "llama-3.1-70b", "node": "gpu-1.rack2.example.com", "tap": "node.gpu-1"}


def loaded(tmp_path, text):
    (tmp_path / "site.toml").write_text(text)
    return load_site(tmp_path / "site.toml")


def test_names_with_dots_need_no_quotes(tmp_path):
    site = loaded(tmp_path, SITE.format(**NAMES))
    assert site == loaded(tmp_path, SITE.format(**{key: f'"{name}"' for key, name in NAMES.items()}))
    assert list(site.services) == ["llama-3", "llama-3.1-70b"]


def test_misspelt_table_is_not_taken_for_part_of_a_name(tmp_path):
    with pytest.raises(InputError, match=r"llama-3\.1-70b\.objectivs: unknown key; did you mean objectives"):
        loaded(tmp_path, SITE.format(**NAMES).replace("objectives", "objectivs"))

import copy
import json
from pathlib import Path

import pytest
import torch

from fusedet.checkpoints.migrations import FORMAT_VERSION, migrate
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.config.schema import RunConfig
from fusedet.settings import checked
from tests.released.zoo import behaviour

ENTRIES = {
    f"{file.name.partition('.')[0]}-{entry}": row
    for file in sorted(Path(__file__).parent.glob("*.zoo.json"))
    for entry, row in json.loads(file.read_text()).items()
}
FIRST_FORMAT = {name: row for name, row in ENTRIES.items() if row["format_version"] == 1}


@pytest.mark.parametrize("row", ENTRIES.values(), ids=ENTRIES)
def test_a_released_entrys_checkpoint_finds_what_it_found(row, tmp_path):
    found, expected = behaviour(row["format_version"], row["config"], tmp_path), {**row["expected"]}
    assert found.pop("weights") == expected.pop("weights")
    # Winograd's error is held under this, and boxes are in pixels.
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    config = read_checkpoint(tmp_path / "entry.ckpt").config
    assert checked(RunConfig, config).model == config["model"]


@pytest.mark.parametrize("row", FIRST_FORMAT.values(), ids=FIRST_FORMAT)
def test_its_upgraded_config_names_todays_classes_and_keeps_its_anchors(row):
    section = copy.deepcopy(row) | {"data_digest": ""}
    migrate(section)
    model = section["config"]["model"]
    assert section["format_version"] == FORMAT_VERSION
    assert model["backbone"]["_target_"] == "fusedet.models.ResNet"
    assert model["weights"]["source"] == model["backbone"]["imagenet_weights"]
    assert model.get("anchors", {}).get("first_stride") is None

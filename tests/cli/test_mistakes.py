import re

import pytest
import torch

from fusedet.checkpoints.reader import read_checkpoint
from tests.cli.conftest import train
from tests.configs import FEW_SHAPES, TINY


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=ssd_resnett", "model=ssd_resnett does not exist. Choose from: .*ssd_resnet34"),
        ("data.batchsize=4", "no key data.batchsize. Did you mean data.batch_size"),
        ("trainer.benchmark=false", r"\+trainer.benchmark=VALUE"),
        ("+data.batchsize=4", "data.batchsize is not a setting"),
        ("+trainer.epochs=4", "trainer.epochs is not an argument"),
        ("+trainer.fast_dev_run=true", "not supported"),
        ("data.train.images=somewhere", "data=shapes has its own splits"),
        ("data.classes=[disk]", "data.classes: the data has no class disk. Did you mean disc"),
        ("search=optuna", "is for sweeps. Add -m"),
        ("data.batch_size=0", "data.batch_size=0: it must be greater than 0"),
        ("data.image_size=32", "data.image_size=32: .*at least 64"),
        ("data.image_size=64,96", "Add -m to sweep"),
        ("data.augment.scale=1.5", r"data.augment.scale=1.5: it must be \[lowest, highest\]"),
        ("data.augment.patch=256", "data.augment.patch=256: it must be less than or equal to 1"),
        ("data.root=somewhere", "Add data=folder"),
        ("ops=fast", "ops='fast': it must be 'auto', 'fused' or 'reference'"),
        ("optim.lr=high", "optim.lr='high': it must be a valid number"),
        ("data.format=tsv", "it must be one of auto, coco, voc"),
        ("seed=-1", "seed=-1"),
        ("seed=${nothing}", "nothing"),
        ("epochs", "epochs is no valid override. Write key=value"),
        ("trainer.max_epochs=0", "trainer.max_epochs=0"),
        ("trainer.accelerator=abacus", "trainer: .*abacus"),
        ("trainer.precision=bf16-true", "boxes need float32"),
        ("trainer.limit_val_batches=0.01", "leaves none of the 2 batches"),
        ("+trainer.val_check_interval=100", "an epoch has 3 batches"),
        ("model.pretrained=gone.pth", "model.pretrained: gone.pth is not a file"),
        ("resume=gone", "cannot change when a run is resumed"),
    ],
)
def test_a_wrong_key_or_value(refused, override, message):
    refused(message, "train", *TINY, *FEW_SHAPES, override)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "data=folder"], "Add data.root=PATH"),
        (["train", "data=folder", "data.root=My Data (1)"], r"My Data \(1\) is not a folder"),
        (["train", "data=folder", "data.root=."], "holds no images"),
        (["train", "data=coco", "data.root=."], r"instances_train2017\.json is missing"),
        (["train", "resume=gone"], "there is no gone/checkpoints/last.ckpt"),
        (["eval"], "(?<=Error: )give either ckpt=PATH"),
        (["predict", "ckpt=."], "is a folder without checkpoints/best.ckpt"),
        (["eval", "ckpt=epoch=3.ckpt"], "epoch=3.ckpt is not a file"),
        (["eval", "predictions=a.json", "annotations=b.json"], "b.json cannot be read"),
    ],
)
def test_a_wrong_path(refused, arguments, message):
    refused(message, *arguments)


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_used_folder_is_left_alone(refused, tmp_path, sweep):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "thesis.txt").write_text("precious")
    refused("run exists and is not an empty folder", "train", *sweep, "run_dir=run")


def test_an_unusable_checkpoint(refused, tmp_path, trained):
    best = read_checkpoint(trained).path
    content = torch.load(best)
    file = tmp_path / "bad.ckpt"
    file.write_bytes(best.read_bytes()[:5000])
    refused("cannot be read as a checkpoint", "eval", f"ckpt={file}")
    torch.save(content["state_dict"], file)
    refused("is not a fusedet checkpoint", "eval", f"ckpt={file}")
    torch.save(content | {"state_dict": {}}, file)
    refused("do not fit the model", "eval", f"ckpt={file}")
    content["fusedet"]["format_version"] += 1
    torch.save(content, file)
    refused("Upgrade fusedet", "eval", f"ckpt={file}")


def test_data_of_other_classes(refused, trained, shared_data):
    other = ("data=folder", f"data.root={shared_data / 'chess_sample'}")
    refused("Classes are matched by name", "eval", f"ckpt={trained}", *other)


def test_a_diverging_run_stops_with_the_cure(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path / "run", "optim=sgd", "optim.lr=1e30", "trainer.gradient_clip_val=null")
    message = r"The loss is \w+ at step 2\. Lower optim\.lr.*\nIts images: (\S+\.png(, |\n)){4}"
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_a_broken_config_file(refused, tmp_path):
    (tmp_path / "mine" / "optim").mkdir(parents=True)
    (tmp_path / "mine" / "optim" / "own.yaml").write_text("lr: [1\nname: sgd")
    refused(r"not valid YAML.*own\.yaml.*line 1", "train", "--config-dir", "mine", "optim=own")

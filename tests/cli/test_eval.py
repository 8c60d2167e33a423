import json
import shutil

import pytest

from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data.config import DataConfig
from fusedet.data.shapes import CLASSES
from tests.cli.conftest import fusedet, metrics_of, train

PICTURES = {"pr_curves", "confusion_matrix", "errors", "worst_images"}


def evaluate(run_dir, *overrides):
    fusedet("eval", *overrides, "trainer.accelerator=cpu", f"run_dir={run_dir}")
    return metrics_of(run_dir)


def pictures_in(run_dir):
    return {path.stem for path in run_dir.glob("*.png")}


def shapes_folder(run_dir):
    return DataConfig(**read_checkpoint(run_dir).config["data"]).shapes.folder()


def test_a_checkpoint_alone_gives_its_score_on_either_path(tmp_path, trained, path, capsys):
    metrics = evaluate(
        tmp_path / "out", f"ckpt={trained / 'checkpoints' / 'best.ckpt'}", f"ops={path}"
    )
    assert metrics["ops"] == path
    assert metrics["map"] == pytest.approx(metrics_of(trained)["map"], abs=0.002)
    printed = capsys.readouterr().out.split()
    assert {*metrics["coco"], *CLASSES} <= set(printed)
    assert len(metrics["coco"]) == 12


def test_predictions_are_in_original_pixels_under_the_data_sets_ids(tmp_path, trained):
    scored = evaluate(tmp_path / "out", f"ckpt={trained}", "split=test", "voc07=true")
    files = (
        f"predictions={tmp_path / 'out' / 'predictions.json'}",
        f"annotations={shapes_folder(trained) / 'test' / 'annotations.json'}",
    )
    again = evaluate(tmp_path / "again", *files, "voc07=true")
    assert scored["voc07"] > 0
    assert (again["map"], again["voc07"]) == pytest.approx((scored["map"], scored["voc07"]))
    told = evaluate(tmp_path / "told", *files, f"score_threshold={scored['score_threshold']}")
    for key in ("precision", "recall", "map_interval"):
        assert told[key] == pytest.approx(scored[key], abs=1e-4)
    assert pictures_in(tmp_path / "again") == PICTURES - {"worst_images"}


def test_other_data_is_matched_by_class_name(tmp_path, trained):
    source = shapes_folder(trained) / "val"
    document = json.loads((source / "annotations.json").read_text())
    for entry, key in [(c, "id") for c in document["categories"]] + [
        (a, "category_id") for a in document["annotations"]
    ]:
        entry[key] = 100 - entry[key]
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "images").symlink_to(source, target_is_directory=True)
    (tmp_path / "data" / "val.json").write_text(json.dumps(document))
    (tmp_path / "data" / "train.json").write_text(json.dumps(document))
    metrics = evaluate(tmp_path / "out", f"ckpt={trained}", "data=folder", "data.root=data")
    assert list(metrics["per_class"]) == list(CLASSES[::-1])
    assert metrics["map"] == pytest.approx(metrics_of(trained)["map"])
    results = json.loads((tmp_path / "out" / "predictions.json").read_text())
    assert {(r["category_id"], r["category_name"]) for r in results} == {
        (99 - label, name) for label, name in enumerate(CLASSES)
    }


def test_no_detections_score_zero(tmp_path, trained):
    metrics = evaluate(
        tmp_path / "out", f"ckpt={trained}", "model.postprocess.score_threshold=1", "voc07=true"
    )
    assert (metrics["map"], metrics["map50"], metrics["voc07"]) == (0, 0, 0)
    assert json.loads((tmp_path / "out" / "predictions.json").read_text()) == []
    assert metrics["best_f1"] is None
    assert pictures_in(tmp_path / "out") == PICTURES


def test_the_suggested_threshold_gives_the_promised_precision_and_recall(tmp_path, trained, capsys):
    metrics = evaluate(tmp_path / "out", f"ckpt={trained}")
    best, objects = metrics["best_f1"], sum(row["objects"] for row in metrics["per_class"].values())
    assert f"score_threshold={best['score_threshold']} " in capsys.readouterr().out
    assert pictures_in(tmp_path / "out") == PICTURES
    threshold = f"score_threshold={best['score_threshold']}"
    fusedet("predict", f"ckpt={trained}", threshold, "draw=false", "device=cpu", "run_dir=kept")
    kept = json.loads((tmp_path / "kept" / "predictions.json").read_text())
    assert len(kept) * best["precision"] == pytest.approx(objects * best["recall"])
    assert 0 < best["f1"] < 1


def test_another_size_and_batch(tmp_path, trained):
    metrics = evaluate(
        tmp_path / "out", f"ckpt={trained}", "data.image_size=[72,80]", "data.batch_size=5"
    )
    assert 0.05 < metrics["map50"] != metrics_of(trained)["map50"]


def test_cocos_own_example(tmp_path, shared_data):
    folder = shared_data / "coco_eval"
    metrics = evaluate(
        tmp_path / "out",
        f"predictions={folder / 'instances_val2014_fakebbox100_results.json'}",
        f"annotations={folder / 'instances_val2014_100.json'}",
    )
    expected = json.loads((folder / "expected.json").read_text())
    assert metrics["coco"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_shapes_can_be_named_as_the_data(tmp_path, trained):
    assert (
        evaluate(tmp_path / "out", f"ckpt={trained}", "data=shapes", "data.shapes.train=3")["map"]
        > 0
    )


@pytest.mark.slow
def test_only_the_runs_own_data_has_images_held_out(tmp_path, trained):
    def objects(metrics):
        return sum(row["objects"] for row in metrics["per_class"].values())

    unsplit = shutil.copytree(shapes_folder(trained) / "val", tmp_path / "unsplit")
    own = train(tmp_path / "run", "data=folder", "data.root=unsplit", "data.val_fraction=0.1")
    unsplit.rename("moved")
    data = ("data=folder", "data.root=moved")
    assert objects(evaluate(tmp_path / "own", "ckpt=run", *data)) == objects(own)
    assert objects(evaluate(tmp_path / "new", f"ckpt={trained}", *data)) == objects(
        metrics_of(trained)
    )

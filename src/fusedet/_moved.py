"""The released names of modules that have moved. Importing one gives the module of today."""

import importlib
import pkgutil
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The old package, the new one, and the modules: old=new, where the name has changed too.
_MOVES = [
    ("bench", "bench.comparison", "agreement chart end_to_end model_operators torchvision_ssd "
                                  "workload"),
    ("bench", "bench.measure", "timing memory hardware size"),
    ("bench", "commands", "ab"),
    ("bench", "selftest", "parity"),
    ("cli", "commands", "hydra_errors"),
    ("data", "data.formats", "text_files"),
    ("data", "data.loading", "augmentation batches framing image_cache mosaic packed_records "
                             "render transfer"),
    ("data", "data.reading", "ambiguity checks class_folders files folder hold_out official "
                             "overlap selection"),
    ("deploy", "deploy.export", "onnx_file pt2_file self_check standalone=module"),
    ("models", "models.backbones", "backbone=resnet"),
    ("models", "models.weights", "pretrained weight_files=files stored=checkpoint"),
    ("ops", "ops._convolution", "convolution direct tapwise winograd conv_norm"),
    ("ops", "ops._extension", "builder toolchain"),
    ("ops", "ops._norm", "norm ranks"),
    ("training", "commands", "evaluate predict export data_report=check_data trained=opening "
                             "fit=train"),
    ("training", "data.reading", "reading=dataset sources"),
    ("training", "reports", "pictures eval_charts=charts eval_report=mistakes "
                            "anchor_report=anchors"),
    ("training", "runs", "run_folder=folder resuming"),
    ("training", "training.callbacks", "checkpoints dashboard progress faults=interruptions"),
    ("training", "training.tasks", "task=base detection_task=detection "
                                   "classification_task=classification loss_log averaging"),
]  # fmt: skip

# The names that an old module had, and that are now another or elsewhere.
_RENAMED = {
    "bench.parity": {"check_kernels": "selftest.checks:check_kernels"},
    "data.batches": {"Undecoded": "data.loading.batches:EncodedTiles"},
    "deploy.standalone": {"Standalone": "deploy.export.module:ExportModule"},
    "models.backbone": {"Backbone": "models:ResNet"},
    "models.stored": {
        "Stored": "models.weights.checkpoint:Checkpoint",
        "stored_model": "models.weights.checkpoint:restore_model",
    },
    "training.checkpoints": {
        "Stored": "models.weights.checkpoint:Checkpoint",
        "read_checkpoint": "models.weights.checkpoint:read_checkpoint",
    },
    "training.faults": {
        "faults_explained": "runs.faults:faults_explained",
        "is_out_of_memory": "errors:is_out_of_memory",
    },
    "training.fit": {"Outcome": "runs.folder:Run"},
    "training.predict": {"Predicted": "commands.predict:PredictionRun"},
    "training.resuming": {"Resumed": "runs.resuming:ResumePoint"},
    "training.trained": {"Trained": "commands.opening:LoadedModel"},
}

_NEW_NAMES = {
    f"fusedet.{old}.{module.partition('=')[0]}": f"fusedet.{new}.{module.rpartition('=')[2]}"
    for old, new, modules in _MOVES
    for module in modules.split()
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NEW_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        moved = importlib.import_module(_NEW_NAMES[module.__name__])
        for name, place in _RENAMED.get(module.__name__.removeprefix("fusedet."), {}).items():
            setattr(moved, name, pkgutil.resolve_name(f"fusedet.{place}"))
        sys.modules[module.__name__] = moved  # which is what `import` then gives


def install() -> None:
    # First, so that the files that an older install has left behind are not found instead.
    sys.meta_path.insert(0, _MovedModules())

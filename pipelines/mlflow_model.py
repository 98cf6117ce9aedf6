"""A run's weights as an MLflow model, for the registry and `mlflow models serve`."""

import shutil
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

import yoloformer
from yoloformer.inference.detections import DISPLAY_CONFIDENCE
from yoloformer.training.run import Tracking

NAME = "model"
LIBRARIES = (
    *("matplotlib", "mlflow", "numpy", "opencv-python-headless", "pillow", "platformdirs", "pyarrow", "pydantic"),
    *("safetensors", "timm", "torch", "torchvision", "xxhash"),
)

warnings.filterwarnings("ignore", message=".*An input example was not provided")


def log_model(client: MlflowClient, tracking: Tracking, weights: Path, step: int) -> None:
    """Once per run. The model carries our source, since no package index has it."""
    outputs = client.get_run(tracking.run_id).outputs
    if outputs and outputs.model_outputs:
        return
    logged = client.create_logged_model(tracking.experiment_id, NAME, tracking.run_id)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "yoloformer"
        shutil.copytree(Path(yoloformer.__file__).parent, source, ignore=shutil.ignore_patterns("__pycache__"))
        mlflow.pyfunc.save_model(
            f"{folder}/{NAME}",
            loader_module="yoloformer.inference.serving",
            data_path=str(weights),
            code_paths=[str(source)],
            mlflow_model=Model(run_id=tracking.run_id, model_id=logged.model_id),
            signature=ModelSignature(
                Schema([ColSpec("binary", "image")]),
                params=ParamSchema([ParamSpec("confidence", "double", DISPLAY_CONFIDENCE)]),
            ),
            pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in LIBRARIES],
        )
        client.log_model_artifacts(logged.model_id, f"{folder}/{NAME}")
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(tracking.run_id, [LoggedModelOutput(logged.model_id, step)])

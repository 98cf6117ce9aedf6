"""The files in cluster/, against each tool's own schema or linter."""

import json
import subprocess
from importlib import resources

import botocore.session
import botocore.validate
import jsonschema
import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from servers import ROOT, program

from pipelines import capacity
from yoloformer.config import Placement

CLUSTER = ROOT / "cluster"
KUBERNETES = "1.33"


def kustomized(name):
    command = [program("kubectl"), "kustomize", CLUSTER / "kuberay" / name]
    (document,) = yaml.safe_load_all(subprocess.run(command, check=True, capture_output=True).stdout)
    return document


@pytest.mark.parametrize(("linter", "pattern"), [("shellcheck", "*.sh"), ("hadolint", "Dockerfile")])
def test_linters_pass(linter, pattern):
    linted = subprocess.run([program(linter), *CLUSTER.glob(pattern)], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout


def test_pods_and_services_fit_kubernetes_schemas_and_are_private():
    spec = kustomized("cluster")["spec"]
    documents = list(yaml.safe_load_all((CLUSTER / "kuberay/mlflow.yaml").read_text()))
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    for document in documents + [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in groups]:
        kubernetes_validate.validate(document, KUBERNETES, strict=True)
    assert spec["authOptions"] == {"mode": "token"}
    assert {spec["headGroupSpec"]["serviceType"], documents[-1]["spec"]["type"]} == {"ClusterIP"}


def test_the_job_brings_its_own_cluster_which_grows_to_64_gpus_from_a_head_without_one():
    cluster = kustomized("cluster")
    job = kustomized("job")
    assert job["kind"] == "RayJob" and job["spec"]["rayClusterSpec"] == cluster["spec"]
    cluster["metadata"]["namespace"] = "default"
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    nodes = [kind["resources"] for kind in kinds for _ in range(max(1, kind["max_workers"]))]
    request = capacity.worker_request(Placement(workers="32:64"), nodes)
    assert not nodes[0].get("GPU") and request.gpu and request.room_on(nodes) == 64


def test_the_launcher_file_fits_rays_schema_and_ec2s():
    config = yaml.safe_load((CLUSTER / "aws.yaml").read_text())
    jsonschema.validate(config, json.loads((resources.files("ray.autoscaler") / "ray-schema.json").read_text()))
    request = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for kind in config["available_node_types"].values():
        botocore.validate.validate_parameters(kind["node_config"] | {"MinCount": 1, "MaxCount": 1}, request)
        assert not kind["node_config"]["NetworkInterfaces"][0]["AssociatePublicIpAddress"]

"""The private names of PyTorch and Ray that we use, which a new version of either may change."""

import ast
import os

import pytest
import ray
import torch
from history import ROOT

from pipelines import cluster, ray_internals
from yoloformer.support import torch_internals

HOMES = {"torch": "yoloformer/support/torch_internals.py", "ray": "pipelines/ray_internals.py"}


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("library", HOMES)
def test_one_file_has_them_all(library):
    users = set()
    for package in ("yoloformer", "pipelines", "tune"):
        for file in (ROOT / package).rglob("*.py"):
            for first, *rest in (name.split(".") for name in dotted_names(file.read_text())):
                if first == library and any(part.startswith("_") and not part.endswith("__") for part in rest):
                    users.add(file.relative_to(ROOT).as_posix())
    assert users == {HOMES[library]}


def test_foreach_ops_and_trees():
    ones = [torch.ones(2), torch.ones(3)]
    values = torch_internals.foreach_sub([torch.full((2,), 5.0), torch.full((3,), 7.0)], ones)
    torch_internals.foreach_mul_(values, torch.tensor(2.0))
    torch_internals.foreach_add_(values, ones, alpha=3)
    torch_internals.foreach_copy_(ones, values)
    torch_internals.foreach_zero_(values)
    sums = torch_internals.tree_map_only(torch.Tensor, torch.sum, {"copied": ones, "zeroed": (*values, "text")})
    assert torch_internals.tree_leaves(sums) == [22, 45, 0, 0, "text"]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_optimizer_skips_its_step_when_told(kind):
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    optimizer = kind([parameter], lr=0.1, fused=True)
    for found_inf in (1.0, 0.0):
        torch_internals.step_unless(optimizer, torch.tensor(found_inf))
        assert parameter.eq(1).all() == bool(found_inf)


def test_the_scalers_state_has_the_growth_tracker():
    assert torch.amp.GradScaler("cpu").state_dict()[torch_internals.GROWTH_TRACKER] == 0


@pytest.mark.skipif(not os.access("/proc/cpuinfo", os.R_OK), reason="needs Linux's list of CPU flags")
def test_bfloat16_is_what_the_cpu_says():
    assert torch_internals.cpu_has_bfloat16() == ("avx512_bf16" in (ROOT / "/proc/cpuinfo").read_text())


def test_the_compilers_settings_hold_within_and_its_failure_is_known():
    seen = []

    def failing(graph, _):
        seen.append((torch._dynamo.config.optimize_ddp, torch._functorch.config.force_non_lazy_backward_lowering))
        raise RuntimeError("no compiler")

    with torch_internals.compiling_stages(), pytest.raises(Exception, match="no compiler") as failure:
        torch.compile(lambda x: x + 1, backend=failing)(torch.ones(1))
    assert seen == [(False, True)] and torch._dynamo.config.optimize_ddp
    assert torch_internals.is_compiler_failure(failure.value)
    assert not torch_internals.is_compiler_failure(RuntimeError("out of memory"))


def test_a_local_ray_is_on_loopback_and_its_node_groups_are_read(monkeypatch):
    monkeypatch.setattr("ray._private.services.node_ip_address_from_perspective", lambda *_: "127.0.0.2")
    with cluster.connected():
        assert cluster.is_on_loopback() and ray_internals.autoscaler_node_groups() == []
        config = ray.core.generated.autoscaler_pb2.ClusterConfig()
        config.node_group_configs.add(resources={"CPU": 4, "GPU": 1}, max_count=3)
        ray._private.worker.global_worker.gcs_client.report_cluster_config(config.SerializeToString())
        assert ray_internals.autoscaler_node_groups() == [({"CPU": 4, "GPU": 1}, 3)]

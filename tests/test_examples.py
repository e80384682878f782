"""The examples of whole models, against PyTorch."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torchvision

import mlx_modops
from docs.examples import resnet18, track_pytorch
from tests import oracle

ROOT = Path(__file__).parent.parent


def test_resnet18_gives_pytorchs_logits_with_real_weights():
    try:
        weights = huggingface_hub.hf_hub_download(*resnet18.WEIGHTS)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("no network: ResNet-18's weights cannot be fetched from Hugging Face")
    reference, photo = torchvision.models.resnet18().eval(), resnet18.photo()
    reference.load_state_dict(safetensors.torch.load_file(weights))
    expected = reference(oracle.to_torch(photo)).detach().numpy()

    logits = np.array(resnet18.ResNet18().load_weights(weights).eval()(photo))
    np.testing.assert_allclose(logits, expected, rtol=1e-4)
    loaded = mlx_modops.load_torch(resnet18.ResNet18(), weights)
    oracle.assert_close(loaded.layer4[1].conv2.weight, reference.layer4[1].conv2.weight, 0)


@pytest.mark.parametrize("name", track_pytorch.TASKS)
def test_training_tracks_pytorch(name):
    ours, theirs = np.transpose(track_pytorch.losses(*track_pytorch.TASKS[name]))
    assert len(ours) == 20
    assert theirs[-1] < 0.7 * theirs[0]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_two_processes_give_the_gradients_of_one():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = "from mlx._distributed_utils.launch import main; main()"
    options = ["-n", "2", "--backend", "ring", "--starting-port", str(port)]
    command = [
        sys.executable,
        "-c",
        launcher,
        *options,
        sys.executable,
        "docs/examples/data_parallel.py",
    ]
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=200,
    )
    gaps = re.findall(r"2 processes: within (\S+)", result.stdout)
    assert len(gaps) == 3, result.stdout + result.stderr
    assert max(map(float, gaps)) < 1e-5

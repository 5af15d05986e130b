"""Gloo ranks that load and run vLLM's models.

vLLM's package on PyPI has no CPU kernels, so plain torch stands in for attention.
"""

import contextlib
import datetime
import gc
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from attention import causal_attention
from torch import Tensor
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins

_PATIENCE = datetime.timedelta(minutes=3)


def join_group(store, rank, world_size):
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    # vLLM would start an interpreter to look at each architecture, and collects garbage around each load.
    registry._run_in_subprocess = lambda function: function()
    gc.freeze()
    load_general_plugins()
    distributed.init_distributed_environment(world_size, rank, f"file://{store}", rank, "gloo", _PATIENCE)


@contextlib.contextmanager
def process_group(store, world_size):
    """Gives `call(function, ...)`, which lists each rank's result. Forking saves importing vLLM again."""
    with contextlib.ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, fork, join_group, (store, rank, world_size)))
            for rank in range(world_size)
        ]

        def call(function, *arguments, **options):
            futures = [pool.submit(function, *arguments, **options) for pool in pools]
            return [future.result() for future in futures]

        call(int)
        yield call


def engine_config(folder, **options):
    """What `vllm serve FOLDER --quantization narrows` sends to its workers."""
    defaults = {"quantization": "narrows", "dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
    defaults["compilation_config"] = {"custom_ops": ["none"]}  # vLLM's own torch code for norms and rotations.
    arguments = EngineArgs(str(folder), tensor_parallel_size=torch.distributed.get_world_size(), **defaults | options)
    # The CPU platform asks for triton-cpu, which only parts of vLLM that are not run here use.
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        return pickle.loads(pickle.dumps(arguments.create_engine_config()))


@contextlib.contextmanager
def loaded_model(folder, adjust_config=lambda _: None, **options):
    config = engine_config(folder, **options)
    adjust_config(config)
    with set_current_vllm_config(config), contextlib.ExitStack() as stack:
        distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size, backend="gloo")
        stack.callback(distributed.destroy_model_parallel)
        stack.enter_context(mock.patch.object(Attention, "forward", _attend))
        model = get_model(vllm_config=config)
        with set_forward_context(None, config), torch.inference_mode():
            yield model


def _attend(layer, query, key, value):
    return attend(query, key, value, layer.head_size, layer.impl.scale, layer.impl.sinks)


@torch.library.custom_op("tests::attend", mutates_args=())
def attend(query: Tensor, key: Tensor, value: Tensor, head_size: int, scale: float, sinks: Tensor | None) -> Tensor:
    """An operator, so that vLLM can split its graphs here."""
    heads = (x.reshape(len(x), -1, head_size).transpose(0, 1) for x in (query, key, value))
    return causal_attention(*heads, scale, sinks).transpose(0, 1).flatten(1).contiguous()


attend.register_fake(lambda query, *_: query.new_empty(query.shape).flatten(1))


def run_model(model, ids):
    """The logits of one sequence, as lists, which pass between processes with no shared memory."""
    return model.compute_logits(model(input_ids=torch.tensor(ids), positions=torch.arange(len(ids)))).tolist()


def logits(folder, ids, **options):
    with loaded_model(folder, **options) as model:
        return run_model(model, ids)


def traced_logits(folder, ids, **options):
    with loaded_model(folder, **options) as model, torch.compiler.set_stance("default"):
        model.compile(backend="aot_eager", fullgraph=True)
        return run_model(model, ids)

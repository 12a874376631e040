"""Every use of TensorFlow's private API. A build is tied to one minor version, so it holds still."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.dtensor.python import api as dtensor_api
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, executor, forwardprop_util, record, tape
from tensorflow.python.eager.polymorphic_function import function_type_utils, polymorphic_function
from tensorflow.python.framework import (
    config,
    convert_to_constants,
    kernels,
    meta_graph,
    op_def_registry,
    ops,
)
from tensorflow.python.ops import control_flow_util
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import function_deserialization

_Result = TypeVar("_Result")

# The functions that we replace, as pkgutil.resolve_name spells them. Each is looked up at each call.
_PYTHON = "tensorflow.python"
TRACE_FUNCTION = f"{_PYTHON}.framework.func_graph:func_graph_from_py_func"
TRACE_CACHE_KEY = f"{_PYTHON}.eager.polymorphic_function.function_context:make_function_context"
FIND_TRACE = f"{_PYTHON}.eager.polymorphic_function.tracing_compilation:trace_function"
CALL_FUNCTION = f"{_PYTHON}.eager.polymorphic_function.polymorphic_function:Function.__call__"
CALL_TRACE = f"{_PYTHON}.eager.polymorphic_function.concrete_function:ConcreteFunction._call_flat"
RUN_FUNCTION = f"{_PYTHON}.eager.context:Context.call_function"
TAPE_GRADIENT = f"{_PYTHON}.eager.imperative_grad:imperative_grad"
TAPE_WATCH = f"{_PYTHON}.eager.tape:watch"
FUSED_BATCH_NORM = f"{_PYTHON}.ops.gen_nn_ops:fused_batch_norm_v3"
SAVE_GRAPH = f"{_PYTHON}.saved_model.save:_fill_meta_graph_def"
FREEZE_GRAPH = f"{_PYTHON}.framework.convert_to_constants:export_meta_graph"
DATASET_FUNCTION = f"{_PYTHON}.data.ops.structured_function:StructuredFunctionWrapper.__init__"
DATASET_LOOP = f"{_PYTHON}.data.ops.dataset_autograph:_general_purpose_scan"
DATASET_REDUCE = f"{_PYTHON}.data.ops.dataset_ops:DatasetV2.reduce"
NEXT_BATCH = f"{_PYTHON}.data.ops.iterator_ops:OwnedIterator._next_internal"
NEXT_BATCH_IF_ANY = f"{_PYTHON}.data.ops.iterator_ops:OwnedIterator.get_next_as_optional"
LITERT_FROM_KERAS = "tensorflow.lite.python.lite:TFLiteKerasModelConverterV2.convert"
LITERT_FROM_FUNCTIONS = "tensorflow.lite.python.lite:TFLiteFrozenGraphConverterV2.convert"

_BARRIER, _OUR_KERNEL = "XlaOptimizationBarrier", "tf_fused_bn"
_HIDDEN = "_grappler_do_not_remove"
_NOTED_SIZE = "_tf_fused_bn_batch_size"


def never_converted(function: Any) -> Any:
    """AutoGraph leaves it alone. Unlike do_not_convert, this keeps AutoGraph on for what it calls."""
    return autograph.autograph_artifact(function)


def op_definition(op_type: str) -> Any:
    return op_def_registry.get(op_type)


def is_under_xla() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(graph)


def in_xla_context_of(op: tf.Operation) -> contextlib.AbstractContextManager[None]:
    """For after a trace. If get_concrete_function began it, its XLA context ended with it."""
    was_inside = control_flow_util.GetContainingXLAContext(op._get_control_flow_context())
    manager: contextlib.AbstractContextManager[None]
    manager = polymorphic_function.OptionalXlaContext(was_inside is not None)
    return manager


def is_deterministic() -> bool:
    return bool(config.is_op_determinism_enabled())


def uses_dtensor() -> bool:
    return dtensor_api._dtensor_singleton is not None


def set_apart(cache_key: Any, tag: Hashable) -> Any:
    """A key under which a tf.function traces anew, once for each tag."""
    return cache_key._replace(context=(cache_key.context, tag))


def grappler_mixes_precision() -> bool:
    return bool(tf.config.optimizer.get_experimental_options().get("auto_mixed_precision"))


def memory_limit(device: str) -> int:
    """The bytes that TensorFlow may use there."""
    devices = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        indices = range(pywrap_tfe.TF_DeviceListCount(devices))
        wanted = device[device.index("/device:") :]
        names = [pywrap_tfe.TF_DeviceListName(devices, index) for index in indices]
        index = next(index for index in indices if names[index].endswith(wanted))
        return int(pywrap_tf_session.TF_DeviceListMemoryBytes(devices, index))
    finally:
        pywrap_tfe.TF_DeleteDeviceList(devices)


def executor_with_thread() -> Any:
    return executor.new_executor(enable_async=True)


def call_on(chosen: Any, function: Callable[[], _Result]) -> _Result:
    """Its eager ops return early, with results that are ready later. executor_scope would wait."""
    state = context.context()
    usual = state.executor
    try:
        state.executor = chosen
        return function()
    finally:
        state.executor = usual


def register_vectorizer(op_type: str, stand_in: Callable[[tf.Operation, list[bool]], Any]) -> None:
    """For tf.vectorized_map. Given an op and which of its inputs are stacked, `stand_in` gives a
    concrete function to vectorize in its place, or None for a loop over the op."""

    @pfor.RegisterPFor(op_type)
    def convert(given: Any) -> list[Any]:
        function = stand_in(given.op, [value.is_stacked for value in given.inputs])
        if function is None:
            return [pfor.wrap(value, True) for value in _in_a_loop(given)]
        outer = given.pfor
        converter = pfor.PFor(
            outer.loop_var,
            outer.loop_len_vector[0],
            function.graph.get_operations(),
            outer.fallback_to_while_loop,
            outer.all_indices,
            outer.all_indices_partitioned,
            outer.pfor_config,
        )
        return list(pfor._convert_function_call(function, converter, given.inputs))


def _in_a_loop(given: Any) -> list[tf.Tensor]:
    """TensorFlow's own loop warns, and has no bound, which XLA needs for its gradient."""

    def one(i: tf.Tensor) -> list[tf.Tensor]:
        return repeat(given.op, [v[i] if is_stacked else v for v, is_stacked, _ in given.inputs])

    length = given.pfor.loop_len_vector
    known = tf.get_static_value(length)
    indices = tf.range(length[0]) if known is None else tf.constant([*range(known[0])], tf.int32)
    return list(tf.map_fn(one, indices, fn_output_signature=[v.dtype for v in given.outputs]))


# Functions


def function_around(graph: Any) -> Any:
    """The graph of the tf.function that a loop's body or a branch belongs to."""
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def needs_own_graph(function: Any) -> bool:
    """Whether a tf.function is to be run in a way that the current graph is not."""
    return bool(function._attributes or function._jit_compile and not is_under_xla())


def run_code_of(function: Any, args: Any, kwargs: Any) -> Any:
    """In the current graph, as a later trace of that tf.function would run it."""
    options = function._no_variable_creation_config
    bound = function_type_utils.canonicalize_function_inputs(
        args, kwargs, options.polymorphic_type, options.default_values
    )
    status = ag_ctx.Status.ENABLED if options.autograph else ag_ctx.Status.DISABLED
    with ag_ctx.ControlStatusCtx(status, options.autograph_options):
        return options.python_function(*bound.args, **bound.kwargs)


# Datasets


def note_batch_size(dataset: tf.data.Dataset, size: int | None) -> None:
    """For one whose batches are not from `batch`."""
    vars(dataset)[_NOTED_SIZE] = size


def batch_size_of(data: Any, replicas: int = 1) -> int:
    """The largest that one replica gets from a dataset or an iterator, or 0 if that does not show."""
    state = vars(data)
    for name in (_NOTED_SIZE, "_batch_size", "_batch_sizes", "_batch_size_t"):
        if state.get(name) is not None:
            size = tf.get_static_value(state[name])
            return 0 if size is None else int(np.max(size))
    if isinstance(data, tf.data.Dataset):
        sources = data._inputs()
    else:
        held = ("_dataset", "_datasets", "_cloned_datasets", "_iterators")
        sources = [
            source for source in tf.nest.flatten([*map(state.get, held)]) if source is not None
        ]
        replicas = state["_strategy"].num_replicas_in_sync if "_strategy" in state else replicas
    size = max((batch_size_of(source, replicas) for source in sources), default=0)
    return (
        math.ceil(size / replicas) if isinstance(data, distribute._LegacyRebatchDataset) else size
    )


# Replicas


def own_copy(variable: Any) -> Any:
    """This replica's, of a variable that each has a copy of."""
    return variable._get() if isinstance(variable, tf.distribute.DistributedValues) else variable


@contextlib.contextmanager
def without_strategy() -> Iterator[Any]:
    """Inside a replica, traces as if there were no others. It gives the default strategy."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield tf.distribute.get_strategy()
    finally:
        distribute_lib._pop_per_thread_mode()


@functools.cache
def has_xla_kernel(op_type: str) -> bool:
    with tf.init_scope(), without_strategy(), tf.device("CPU"):
        _START_XLA(0.0)  # Which registers its kernels.
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return any(kernel.device_type.endswith("_JIT") for kernel in found)


_START_XLA = tf.function(lambda x: tf.constant(x) + 1, jit_compile=True, autograph=False)


# Graphs


def age(op: tf.Operation) -> int:
    """Grows with each op that is added to a graph."""
    return int(op._id)


@contextlib.contextmanager
def added_ops(graph: Any) -> Iterator[list[tf.Operation]]:
    """On leaving, the list has the ops that were added meanwhile."""
    ops, earlier = list[tf.Operation](), graph.num_operations()
    yield ops
    ops += graph.get_operations()[earlier:]


def has_automatic_dependencies() -> bool:
    """Whether a tf.function is being traced, or a branch or a loop inside one."""
    return bool(tf.inside_function() and tf.compat.v1.get_default_graph()._add_control_dependencies)


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """New ops go on its device, outside the user's open scopes, and on no tape."""
    graph = op.graph
    with record.stop_recording(), graph.control_dependencies(None), graph.device(None):
        with graph.device(op.device or None):
            yield


def repeat(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The outputs of the same op on other inputs."""
    if op.op_def.is_stateful:  # Once it is in the graph it would run, whether it is read or not.
        raise ValueError(f"{op.name} is stateful, so it cannot be repeated.")
    dtypes = [output.dtype for output in op.outputs]
    attributes = {name: v for name, v in op.node_def.attr.items() if not name.startswith("_")}
    graph = tf.compat.v1.get_default_graph()
    return list(graph.create_op(op.type, inputs, dtypes, attrs=attributes).outputs)


def when_trace_ends(callback: Callable[[], None]) -> None:
    tf.compat.v1.get_default_graph()._add_scope_exit_callback(callback)


def control_readers(op: tf.Operation) -> list[tf.Operation]:
    return list(op._control_outputs)


def has_gradient_name(op: tf.Operation) -> bool:
    return "_gradient_op_type" in op.node_def.attr


def has_own_gradient(op: tf.Operation) -> bool:
    """Most overrides are a name. The others are a function, which every call has."""
    return has_gradient_name(op) or op._gradient_function is not None


def custom_gradient_code(op: tf.Operation) -> Any:
    """The code of the gradient that tf.custom_gradient gave this op, or None."""
    function = ops.get_gradient_function(op)
    for name in ("tape_grad_fn", "grad_fn"):
        code = getattr(function, "__code__", None)
        if code is None or name not in code.co_freevars:
            return None
        function = function.__closure__[code.co_freevars.index(name)].cell_contents
    return getattr(function, "__code__", None)


def set_input(op: tf.Operation, index: int, value: tf.Tensor) -> None:
    op._update_input(index, value)


def xla_barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The same values, all at one time, and new to XLA's optimizers. See cc/tf/xla_kernels.cc."""
    # The op has no gradient of its own. An IdentityN's is the right one.
    graph = tf.compat.v1.get_default_graph()
    with graph.gradient_override_map({_BARRIER: "IdentityN"}):
        with graph._kernel_label_map({_BARRIER: _OUR_KERNEL}):
            return list(gen_xla_ops.xla_optimization_barrier(tensors))


def set_flag(op: tf.Operation, attribute: str, value: bool) -> None:
    op._set_attr(attribute, tf.compat.v1.AttrValue(b=value))


def hide_from_grappler(op: tf.Operation) -> None:
    """Its optimizers then leave the op as it is. It is still pruned if nothing reads it."""
    set_flag(op, _HIDDEN, True)


# Exports


def drop_hints(node: Any) -> None:
    """Undoes `xla_barrier` and `hide_from_grappler` in a NodeDef, for a runtime that has none of our ops."""
    if _HIDDEN in node.attr and "data_format" in node.attr:
        del node.attr[_HIDDEN]
    if "_kernel" in node.attr and node.attr["_kernel"].s == _OUR_KERNEL.encode():
        node.op = "IdentityN"
        del node.attr["_kernel"], node.attr["_gradient_op_type"]


def name_in_function(value: tf.Tensor) -> str:
    """A FunctionDef names a tensor by its op's output, which may be a list."""
    op, index = value.op, value.value_index
    for output in op.op_def.output_arg:
        count = len(op.get_attr(output.type_list_attr)) if output.type_list_attr else 1
        count = op.get_attr(output.number_attr) if output.number_attr else count
        if index < count:
            break
        index -= count
    return f"{op.name}:{output.name}:{index}"


def saved_object(saveable_view: Any) -> Any:
    """What was given to tf.saved_model.save."""
    return saveable_view.nodes[0]


def frozen(function: Any) -> Any:
    """A concrete function with its variables as constants."""
    return convert_to_constants.convert_variables_to_constants_v2(function, False)


def graph_of_function(graph: Any, name: str) -> Any:
    return graph._get_function(name).graph


def graph_with(function: Any) -> Any:
    """An empty graph whose library has the function, and all that it calls."""
    graph = tf.Graph()
    function.add_to_graph(graph)
    return graph


def list_ops_again(meta_graph_def: Any) -> None:
    ops_in_use = meta_graph.stripped_op_list_for_graph(meta_graph_def.graph_def)
    meta_graph_def.meta_info_def.stripped_op_list.CopyFrom(ops_in_use)


def replace_dataset_function(wrapper: Any, library: Any) -> None:
    """By the function of the same name in `library`."""
    old = wrapper.function
    for node in (node for function in library.function for node in function.node_def):
        node.attr.pop("_gradient_op_type", None)  # No dataset needs it, and loading it warns.
    loaded = function_deserialization.load_function_def_library(library, load_shared_name_suffix="")
    wrapper._function = loaded[old.function_def.signature.name]
    wrapper._function.set_external_captures(old.captured_inputs)
    wrapper._function.original = old  # Its graph keeps any tf.py_function alive.


# Tapes


def is_any_tape_recording() -> bool:
    return bool(record.could_possibly_record())


def has_tangent(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether a ForwardAccumulator follows any of them."""
    return bool(forwardprop_util.pack_tangents(tensors).tangents)


def on_tape_alone(raw_tape: Any, action: Callable[[], _Result]) -> _Result:
    """Runs `action` while this tape records, and no other. It must add no op to a graph.

    Each thread has its own set of recording tapes, so a new thread leaves the caller's as it is.
    """

    def run() -> _Result:
        tape.push_tape(raw_tape)
        try:
            return action()
        finally:
            tape.pop_tape(raw_tape)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def is_recorded(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether any of them is on a tape that is recording."""
    return bool(record.should_record_backprop(list(tensors)))


def unwanted_gradients(op: Any) -> Collection[int]:
    """In a gradient function: the inputs that the tape does not follow."""
    return getattr(op, "skip_input_indices", None) or ()


def record_op(op: tf.Operation, outputs: Sequence[tf.Tensor]) -> None:
    """Records a graph's op as the source of some of its outputs, in place of any earlier record."""
    if op.inputs and (gradient := ops.get_gradient_function(op)):
        unwanted = {i for i, value in enumerate(op.inputs) if not is_recorded([value])}

        def backward(*incoming: tf.Tensor) -> Any:
            arrived = dict(zip(map(id, outputs), incoming, strict=True))
            op.skip_input_indices = unwanted  # As on the stand-in that a tape makes for an op.
            try:
                with tf.name_scope(f"gradient_tape/{op.name}/"):
                    return tf.nest.flatten(gradient(op, *map(arrived.get, map(id, op.outputs))))
            finally:
                op.skip_input_indices = None

        record.record_operation_backprop_only(op.type, list(outputs), list(op.inputs), backward)


def record_alias(value: tf.Tensor, source: tf.Tensor) -> None:
    """From now on, the gradient of `value` goes to `source`."""
    record.record_operation_backprop_only("Identity", [value], [source], lambda given: [given])

"""Runs the items of a stage on XLA's thread pool, in native code that all kernels share.

The calling thread works too, and waits only for chunks that another thread has claimed, so a busy
pool cannot cause a deadlock. Each call has its own job, which the last thread to use it frees: a
task may start after the call has returned.

Each thread starts in its own range of the items, so that it tends to read what it wrote in the
previous layer, and then takes what is left of the others. Waking a thread takes as long as a small
layer, so one that has finished polls a mailbox for the next job before it returns to the pool.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
from llvmlite import ir

from lutjax.codegen.buffers import allocate_buffer, make_constant_buffer
from lutjax.codegen.control import Variable, loop, when
from lutjax.codegen.cpu.abi import (
    RESOURCE_EXHAUSTED,
    Api,
    CallFrame,
    define_structure,
    get_field,
    read_field,
)
from lutjax.codegen.cpu.machine import Machine
from lutjax.codegen.functions import divide_up, maximum, minimum
from lutjax.codegen.values import (
    INDEX,
    Index,
    Operand,
    Value,
    call_function,
    get_builder,
    make_value,
    select,
)

WORD = ir.IntType(64)
# Takes the call frame, the start and the end of a range of items, and the thread's scratch memory.
STAGE_TYPE = ir.FunctionType(ir.VoidType(), [WORD] * 4)
# Takes the call frame, a stage's function, its item count, its estimated nanoseconds and the size
# of its scratch memory. Returns XLA's error, or 0.
RUN_STAGE_NAME = "lutjax_run_stage"

# Waking a thread takes tens of microseconds, so each must have at least this much to do.
_MIN_NANOSECONDS_PER_THREAD = 25_000
# The same for a thread that is polling its mailbox.
_MIN_NANOSECONDS_PER_POLLING_THREAD = 4_000
_CHUNKS_PER_THREAD = 32
# A poll yields the processor, and takes under a microsecond. The limits apply while other threads
# finish the job, and after that.
_MAX_POLLS_DURING_JOB, _MAX_POLLS_AFTER_JOB = 1000, 40
_MAX_THREADS, _LINE_BYTES = 256, 64
# A mailbox holds one of these, or the address of a `_Range` that is assigned to its thread.
_EMPTY, _POLLING = 0, 1
# A job fills one cache line, and is followed by one line for each thread's range.
_Job = define_structure(
    "Job", "frame function item_count chunk_size scratch_size thread_count done_count users"
)
_Range = define_structure("Range", "next_item end job index")


def call_native(name: str, *arguments: Operand) -> Value:
    """Calls an external function whose arguments and result are integers or pointers."""
    return Value(call_function(name, WORD, *(make_value(x, INDEX).ir for x in arguments)), INDEX)


def get_address(symbol: ir.GlobalValue) -> Value:
    return Value(get_builder().ptrtoint(symbol, WORD), INDEX)


def _call_address(address: Value, signature: ir.FunctionType, *arguments: Operand) -> Value:
    function = get_builder().inttoptr(address.ir, ir.PointerType(signature))
    return Value(get_builder().call(function, [make_value(x, INDEX).ir for x in arguments]), INDEX)


def _get_word_pointer(address: Value) -> ir.Value:
    return get_builder().inttoptr(address.ir, ir.PointerType(WORD))


def _add_atomically(structure: Value, field: Any, increment: Operand) -> Value:
    """Returns the field's earlier value."""
    pointer = _get_word_pointer(structure + field.offset)
    old = get_builder().atomic_rmw("add", pointer, make_value(increment, INDEX).ir, "acq_rel")
    return Value(old, INDEX)


def _load_atomically(address: Value) -> Value:
    return Value(get_builder().load_atomic(_get_word_pointer(address), "acquire", 8), INDEX)


def _replace_atomically(address: Value, expected: Operand, new: Operand) -> Value:
    """Stores `new` if the word equals `expected`, and returns whether it did."""
    operands = (make_value(operand, INDEX).ir for operand in (expected, new))
    pair = get_builder().cmpxchg(_get_word_pointer(address), *operands, "acq_rel", "acquire")
    return Value(get_builder().extract_value(pair, 1), bool)


def _call_api(frame: Value, field: Any, *fields: Operand) -> Value:
    """Calls a function of XLA with a structure of `fields`, and returns its error or 0."""
    arguments = allocate_buffer(INDEX, 2 + len(fields))
    for index, value in enumerate((8 * arguments.width, 0, *fields)):
        arguments[index] = make_value(value, INDEX)
    function = read_field(read_field(frame, CallFrame.api), field)
    return _call_address(function, ir.FunctionType(WORD, [WORD]), arguments.address)


def _call_pool(frame: Value, field: Any, *fields: Operand) -> Value:
    """Calls a function of the thread pool, and returns whether it failed."""
    error = _call_api(frame, field, read_field(frame, CallFrame.context), *fields)
    with when(error != 0):
        _call_api(frame, Api.destroy_error, error)
    return error != 0


def _release_job(job: Value) -> None:
    with when(_add_atomically(job, _Job.users, -1) == 1):
        call_native("lutjax_free", job)


def _repeat_until(is_done: Variable) -> Any:
    """Emits a loop that runs until its body sets `is_done`."""
    builder = get_builder()
    body, end = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    yield
    builder.cbranch(is_done.value.ir, end, body)
    builder.position_at_end(end)


def _get_mailbox(index: Index) -> Value:
    module = get_builder().module
    if (mailboxes := module.globals.get("mailboxes")) is None:
        ir_type = ir.ArrayType(ir.IntType(8), _MAX_THREADS * _LINE_BYTES)
        mailboxes = ir.GlobalVariable(module, ir_type, "mailboxes")
        mailboxes.initializer, mailboxes.align = ir_type(None), _LINE_BYTES
    return get_address(mailboxes) + index * _LINE_BYTES


def _get_range(job: Value, index: Index) -> Value:
    return job + (index + 1) * _LINE_BYTES


def _align_scratch(allocation: Value) -> Value:
    return (allocation + (_LINE_BYTES - 1)) & -_LINE_BYTES


def _run_chunks(job: Value, thread_index: Operand, scratch: Value) -> None:
    thread_count, chunk_size = read_field(job, _Job.thread_count), read_field(job, _Job.chunk_size)
    for offset in loop(0, thread_count):
        items = _get_range(job, (offset + thread_index) % thread_count)
        for _ in _repeat_until(is_done := Variable(make_value(False, bool))):
            start = _add_atomically(items, _Range.next_item, chunk_size)
            stop = minimum(start + chunk_size, read_field(items, _Range.end))
            is_done.value = start >= stop
            with when(start < stop):
                arguments = read_field(job, _Job.frame), start, stop, _align_scratch(scratch)
                _call_address(read_field(job, _Job.function), STAGE_TYPE, *arguments)
                _add_atomically(job, _Job.done_count, stop - start)


def _is_finished(job: Value) -> Value:
    return _load_atomically(job + _Job.done_count.offset) == read_field(job, _Job.item_count)


def _run_task(first_range: Value) -> None:
    """Works on the job of `first_range`, and on each job that then arrives in the mailbox."""
    items, mailbox = Variable(first_range), _get_mailbox(read_field(first_range, _Range.index))
    for _ in _repeat_until(is_idle := Variable(make_value(False, bool))):
        job = read_field(items.value, _Range.job)
        with when(
            (scratch := call_native("lutjax_malloc", read_field(job, _Job.scratch_size))) != 0
        ):
            _run_chunks(job, read_field(items.value, _Range.index), scratch)
            call_native("lutjax_free", scratch)
        is_idle.value = True
        with when(_replace_atomically(mailbox, _EMPTY, _POLLING)):
            _poll_mailbox(mailbox, job)
            with when(~_replace_atomically(mailbox, _POLLING, _EMPTY)):
                items.value, is_idle.value = _load_atomically(mailbox), False
                _replace_atomically(mailbox, items.value, _EMPTY)
        _release_job(job)


def _poll_mailbox(mailbox: Value, job: Value) -> None:
    remaining_count = Variable(make_value(_MAX_POLLS_DURING_JOB, INDEX))
    for _ in _repeat_until(is_done := Variable(make_value(False, bool))):
        call_native("lutjax_yield")
        remaining_count.value -= 1
        with when(_is_finished(job)):
            remaining_count.value = minimum(remaining_count.value, _MAX_POLLS_AFTER_JOB)
        is_done.value = (remaining_count.value == 0) | (_load_atomically(mailbox) != _POLLING)


def _count_threads(frame: Value, item_count: Value, cost: Value) -> Value:
    pool_size = allocate_buffer(INDEX, 1)
    pool_size[0] = make_value(1, INDEX)
    is_polling = _load_atomically(_get_mailbox(1)) == _POLLING
    max_threads = maximum(
        cost // _MIN_NANOSECONDS_PER_THREAD,
        select(is_polling & (cost > 2 * _MIN_NANOSECONDS_PER_POLLING_THREAD), 2, 1),
    )
    with when((max_threads := minimum(max_threads, minimum(item_count, _MAX_THREADS))) > 1):
        _call_pool(frame, Api.get_thread_count, pool_size.address)
    return minimum(max_threads, pool_size[0])


def _write_fields(address: Value, structure: Any, *values: Operand) -> None:
    for (name, _), value in zip(structure._fields_, values, strict=True):
        get_field(address, getattr(structure, name))[0] = make_value(value, INDEX)


def _run_stage(task: ir.Function, frame: Value, stage: Value, *sizes: Value) -> Value:
    """Returns XLA's error if memory is exhausted, and otherwise 0."""
    item_count, cost, scratch_size = sizes
    scratch = call_native("lutjax_malloc", scratch_size := scratch_size + _LINE_BYTES)
    with when(scratch == 0):
        message = make_constant_buffer(np.frombuffer(b"lutjax: out of memory\0", np.uint8))
        get_builder().ret(
            _call_api(frame, Api.create_error, message.address, RESOURCE_EXHAUSTED).ir
        )
    thread_count, allocation = (
        _count_threads(frame, item_count, cost),
        Variable(make_value(0, INDEX)),
    )
    with when(thread_count > 1):
        allocation.value = call_native("lutjax_malloc", (thread_count + 1) * _LINE_BYTES)
    with when((job := allocation.value) == 0):
        _call_address(stage, STAGE_TYPE, frame, 0, item_count, _align_scratch(scratch))
    with when(job != 0):
        chunk_size = divide_up(item_count, thread_count * _CHUNKS_PER_THREAD)
        fields = frame, stage, item_count, chunk_size, scratch_size, thread_count, 0, thread_count
        _write_fields(job, _Job, *fields)
        for index in loop(0, thread_count):
            start, end = (item_count * (index + side) // thread_count for side in (0, 1))
            _write_fields(_get_range(job, index), _Range, start, end, job, index)
        for index in loop(1, thread_count):
            items = _get_range(job, index)
            with (
                when(~_replace_atomically(_get_mailbox(index), _POLLING, items)),
                when(_call_pool(frame, Api.schedule, get_address(task), items)),
            ):
                _release_job(job)
        _run_chunks(job, 0, scratch)
        for _ in _repeat_until(is_done := Variable(make_value(False, bool))):
            is_done.value = _is_finished(job)
            with when(~is_done.value):
                call_native("lutjax_yield")
        _release_job(job)
    call_native("lutjax_free", scratch)
    return make_value(0, INDEX)


def get_library_symbols() -> dict[str, int]:
    """Returns the addresses of the functions of the C library that generated code calls."""
    if sys.platform == "win32":
        library, yield_thread = ctypes.CDLL("ucrtbase"), ctypes.windll.kernel32.SwitchToThread
    else:
        library = ctypes.CDLL(None)
        yield_thread = library.sched_yield
    functions = {"malloc": library.malloc, "free": library.free, "yield": yield_thread}
    if sys.platform == "linux":
        functions |= {
            name: library[name] for name in ("madvise", "mincore", "open", "ioctl", "close")
        }
    pointers = {name: ctypes.cast(entry, ctypes.c_void_p) for name, entry in functions.items()}
    return {f"lutjax_{name}": pointer.value or 0 for name, pointer in pointers.items()}


@functools.cache
def compile_runtime(machine: Machine) -> int:
    """Returns the address of the function `RUN_STAGE_NAME`."""
    module = ir.Module()
    with machine.define_function(module, "task", ir.FunctionType(ir.VoidType(), [WORD])) as task:
        _run_task(Value(task.args[0], INDEX))
        get_builder().ret_void()
    with machine.define_function(module, "run", ir.FunctionType(WORD, [WORD] * 5)) as function:
        error = _run_stage(task, *(Value(argument, INDEX) for argument in function.args))
        get_builder().ret(error.ir)
    return machine.compile_module(str(module), get_library_symbols(), "run")

"""The structures of XLA's foreign function interface (`xla/ffi/api/c_api.h`) that kernels use.

The header only appends fields, so these prefixes hold for every supported jaxlib.
"""

import ctypes
from typing import Any

import numpy as np

from lutjax.codegen.buffers import BYTE_POINTER, Buffer
from lutjax.codegen.values import INDEX, Value, get_builder

# XLA rejects a handler that declares 0.0, or a version newer than its own.
API_VERSION = 0, 1
METADATA_EXTENSION_TYPE = 1
RESOURCE_EXHAUSTED = 8  # an error code


def define_structure(name: str, fields: str) -> Any:
    """Returns a structure of 64-bit fields. Those whose names end in `:32` have 32 bits."""
    types = [
        (field.removesuffix(":32"), ctypes.c_int32 if field.endswith(":32") else ctypes.c_int64)
        for field in fields.split()
    ]
    return type(name, (ctypes.Structure,), {"_fields_": types})


_HEADER = "struct_size extension"
CallFrame = define_structure(
    "CallFrame",
    f"{_HEADER} api context stage operands_size operands_extension operand_count operand_types "
    "operands results_size results_extension result_count result_types results",
)
XlaBuffer = define_structure("XlaBuffer", f"{_HEADER} dtype data rank dims")
Extension = define_structure("Extension", "struct_size type:32 next metadata")
Metadata = define_structure(
    "Metadata", "struct_size version_size extension major:32 minor:32 traits:32"
)
Api = define_structure(
    "Api",
    f"{_HEADER} version_size version_extension version internal_api create_error get_error_details "
    "destroy_error register_handler get_stream register_type get_context set_state get_state "
    "allocate free schedule get_thread_count",
)


def get_memory(address: Value, dtype: Any = INDEX) -> Buffer:
    return Buffer(get_builder().inttoptr(address.ir, BYTE_POINTER), np.dtype(dtype))


def get_field(address: Value, field: Any) -> Buffer:
    """Returns the memory of one field, such as `CallFrame.api`, of the structure at `address`."""
    return get_memory(address + field.offset, f"i{field.size}")


def read_field(address: Value, field: Any) -> Value:
    return get_field(address, field)[0]

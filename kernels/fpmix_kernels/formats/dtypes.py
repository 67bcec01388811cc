"""The wide types, which are cast from and to. Shared code knows a dtype by its name."""

FLOATS = ("float32", "bfloat16", "float16")


def dtype_name(dtype: object) -> str:
    """Of either framework's dtype, or scalar type."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def check_float(argument: str, dtype: object) -> None:
    if dtype_name(dtype) not in FLOATS:
        raise TypeError(f"{argument} must be float32, bfloat16 or float16, not {dtype_name(dtype)}.")

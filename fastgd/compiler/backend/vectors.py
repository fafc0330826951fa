"""Moving vectors of any length to and from memory, and rearranging their lanes.

No masked or gather instruction is used: they are slow on AMD processors, and absent on ARM.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from llvmlite import ir

from fastgd.compiler.backend.values import get_lane_count, get_llvm_type
from fastgd.compiler.ir.graph import BOOL, DType
from fastgd.runtime.memory import CACHE_LINE
from fastgd.runtime.simd import INT32, INT64, call_llvm, emit_shuffle, emit_splat

BYTE, POINTER = ir.IntType(8), ir.PointerType()

type Regions = Mapping[str, ir.Value]


def offset_pointer(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value | int) -> ir.Value:
    """Advance `pointer` by `offset` bytes."""
    if isinstance(offset, int):
        if not offset:
            return pointer
        offset = INT64(offset)
    return builder.gep(pointer, [offset], source_etype=BYTE)


def allocate_stack(
    builder: ir.IRBuilder, llvm_type: ir.Type, alignment: int | None = None
) -> ir.Value:
    """Allocate an uninitialised stack slot, in the entry block so that LLVM can promote it."""
    entry = ir.IRBuilder()
    entry.position_at_start(builder.function.entry_basic_block)
    slot = entry.alloca(llvm_type)
    slot.type, slot.align = POINTER, alignment
    if isinstance(llvm_type, ir.ArrayType):
        # Without this marker, SROA in LLVM 22 merges the vector stores that one load covers, and
        # gives invalid code unless their addresses ascend.
        call_llvm(entry, "llvm.lifetime.start.p0", ir.VoidType(), slot)
    builder.position_at_end(builder.block)
    return slot


def load_word(
    builder: ir.IRBuilder, array: ir.Value, index: ir.Value | int, llvm_type: ir.Type = INT64
) -> ir.Value:
    """Load entry `index` of an array of 8-byte values."""
    offset = 8 * index if isinstance(index, int) else builder.mul(index, INT64(8))
    return builder.load(offset_pointer(builder, array, offset), typ=llvm_type)


def allocate_array(builder: ir.IRBuilder, dtype: DType, size: int) -> ir.Value:
    """Allocate an uninitialised array on the stack, after which a vector can be read."""
    element = BYTE if dtype == BOOL else get_llvm_type(dtype)
    if size == 1:
        return allocate_stack(builder, element)
    padded_size = size + CACHE_LINE // dtype.itemsize
    return allocate_stack(builder, ir.ArrayType(element, padded_size), CACHE_LINE)


def store_words(builder: ir.IRBuilder, array: ir.Value, values: Iterable[ir.Value]) -> None:
    for index, value in enumerate(values):
        builder.store(value, offset_pointer(builder, array, 8 * index))


def _get_byte_type(lanes: int) -> ir.Type:
    return BYTE if lanes == 1 else ir.VectorType(BYTE, lanes)


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, dtype: DType, lanes: int = 1) -> ir.Value:
    if dtype != BOOL:
        return builder.load(pointer, typ=get_llvm_type(dtype, lanes), align=1)
    raw = builder.load(pointer, typ=_get_byte_type(lanes), align=1)
    return builder.icmp_unsigned("!=", raw, raw.type(None))


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, dtype: DType, value: ir.Value) -> None:
    if dtype == BOOL:
        value = builder.zext(value, _get_byte_type(get_lane_count(value)))
    builder.store(value, pointer, align=1)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    is_write, locality, is_data = INT32(0), INT32(3), INT32(1)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, is_write, locality, is_data)


def extract_lane(builder: ir.IRBuilder, value: ir.Value, lane: int) -> ir.Value:
    """Return one lane of a vector. A scalar stands for every lane."""
    return value if get_lane_count(value) == 1 else builder.extract_element(value, INT32(lane))


def pack_lanes(builder: ir.IRBuilder, scalars: Sequence[ir.Value]) -> ir.Value:
    if len(scalars) == 1:
        return scalars[0]
    vector = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, INT32(lane))
    return vector


def select_lanes(builder: ir.IRBuilder, value: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Return the given `lanes` of a vector, or a scalar repeated."""
    if get_lane_count(value) == 1:
        return value if len(lanes) == 1 else emit_splat(builder, value, len(lanes))
    if len(lanes) == 1:
        return extract_lane(builder, value, lanes[0])
    if [*lanes] == [*range(get_lane_count(value))]:
        return value
    return emit_shuffle(builder, value, value, [*lanes])


def pad_vector(builder: ir.IRBuilder, value: ir.Value, padding: ir.Constant) -> ir.Value:
    """Return `padding`, with its first lanes replaced by `value`."""
    count, width = get_lane_count(value), get_lane_count(padding)
    if count == width:
        return value
    widened = select_lanes(builder, value, [min(lane, count - 1) for lane in range(width)])
    return emit_shuffle(
        builder, widened, padding, [k if k < count else width + k for k in range(width)]
    )


def reduce_lanes(
    builder: ir.IRBuilder, value: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]
) -> ir.Value:
    """Combine the lanes of a vector whose length is a power of two."""
    while (count := get_lane_count(value)) > 1:
        halves = range(count // 2), range(count // 2, count)
        value = combine(*(select_lanes(builder, value, half) for half in halves))
    return value


def transpose_vectors(builder: ir.IRBuilder, rows: Sequence[ir.Value]) -> list[ir.Value]:
    """Transpose a square block, by exchanging off-diagonal blocks of size 1, 2, 4 and so on."""
    rows, size = list(rows), len(rows)
    for bit in (1 << k for k in range(size.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        for row in (row for row in range(size) if not row & bit):
            pair = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = (emit_shuffle(builder, *pair, x) for x in (low, high))
    return rows

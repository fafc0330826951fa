"""An intrinsic that selects one of several emitters at run time."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastgd.runtime.ir_math import IRValue
from fastgd.runtime.simd import INT64, IntrinsicDefinition


def make_switch_intrinsic(
    cases: Sequence[Callable[..., Sequence[IRValue]]], result_count: int
) -> Callable[..., Any]:
    """Return an intrinsic that evaluates `cases[k](*operands)` on a tuple of scalars or vectors."""

    @intrinsic
    def dispatch_case(
        typing_context: TypingContext, k: types.Type, operand_tuple: types.UniTuple
    ) -> IntrinsicDefinition:
        def codegen(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            selector, operands = values[0], cgutils.unpack_tuple(builder, values[1])
            slots = [cgutils.alloca_once(builder, operands[0].type) for _ in range(result_count)]
            exit_block = builder.append_basic_block()
            switch_instruction = builder.switch(selector, exit_block)
            for case_index, case in enumerate(cases):
                switch_instruction.add_case(
                    INT64(case_index), block := builder.append_basic_block()
                )
                builder.position_at_end(block)
                case_results = case(*(IRValue(builder, operand) for operand in operands))
                for slot, value in zip(slots, case_results, strict=True):
                    builder.store(value.raw, slot)
                builder.branch(exit_block)
            builder.position_at_end(exit_block)
            return context.make_tuple(builder, signature.return_type, [*map(builder.load, slots)])

        return types.UniTuple(operand_tuple.dtype, result_count)(
            types.int64, operand_tuple
        ), codegen

    return dispatch_case

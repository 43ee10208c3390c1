"""Builds loops in explicit LLVM vector IR, which LLVM lowers to whatever the CPU has.

Numba's own loops widen every integer to 64 bits and cannot load 16-bit floats or prefetch.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from amp_guard_kernels.formats import BFLOAT16, FLOAT16

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
CACHE_LINE = 64

Value = Any  # llvmlite has no annotations


def _mangled(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_mangled(kind.element)}"
    return kind.intrinsic_name


def like(vector: Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, vector.type.count)


def filled(kind: ir.VectorType, value: float) -> Value:
    return ir.Constant(kind, [value] * kind.count)


class Emitter:
    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.b = builder
        triple, _, features = context.codegen().magic_tuple()
        # Elsewhere LLVM would call a runtime routine for float16 that the JIT may not have.
        self._has_half = "+f16c" in features.split(",") or triple.startswith(("aarch64", "arm64"))

    def call(self, name: str, *args: Value, result: ir.Type | None = None) -> Value:
        """An LLVM intrinsic that is overloaded on the type of its last argument."""
        kind = ir.FunctionType(result or args[-1].type, [arg.type for arg in args])
        name = f"llvm.{name}.{_mangled(args[-1].type)}"
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), args)

    def reduce(self, operation: str, vector: Value) -> Value:
        return self.call(f"vector.reduce.{operation}", vector, result=vector.type.element)

    def lanes(self, vector: Value, picked: Sequence[int]) -> Value:
        mask = ir.Constant(ir.VectorType(I32, len(picked)), list(picked))
        return self.b.shuffle_vector(vector, vector, mask)

    def total(self, vector: Value) -> Value:
        """The sum of the lanes in float64, pairwise."""
        if vector.type.element != F64:
            vector = self.b.fpext(vector, like(vector, F64))
        while (count := vector.type.count) > 1:
            halves = range(count // 2), range(count // 2, count)
            vector = self.b.fadd(*(self.lanes(vector, half) for half in halves))
        return self.b.extract_element(vector, I32(0))

    def splat(self, scalar: Value, count: int) -> Value:
        one = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
        return self.lanes(self.b.insert_element(one, scalar, I32(0)), [0] * count)

    def load(self, address: Value, kind: ir.Type, offset: int = 0) -> Value:
        pointer = self.b.inttoptr(self.b.add(address, I64(offset)), kind.as_pointer())
        return self.b.load(pointer, align=1)

    def store(self, value: Value, address: Value) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=1)

    def prefetch(self, address: Value, offset: int = 0) -> None:
        """Never faults, so it may run past the end of a tensor."""
        pointer = self.b.inttoptr(self.b.add(address, I64(offset)), I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(self.b.module, kind, "llvm.prefetch.p0")
        self.b.call(function, [pointer, I32(0), I32(3), I32(1)])

    def loop(
        self,
        start: Value,
        stop: Value,
        step: int,
        state: Sequence[Value],
        body: Callable[..., Sequence[Value]],
    ) -> list[Value]:
        """`for i in range(start, stop, step): state = body(i, *state)`, compiled as written."""
        b = self.b
        entry = b.block
        head, inside, after = (b.append_basic_block(name) for name in ("head", "body", "after"))
        b.branch(head)
        b.position_at_end(head)
        nodes = [b.phi(value.type) for value in (start, *state)]
        b.cbranch(b.icmp_signed("<", nodes[0], stop), inside, after)
        b.position_at_end(inside)
        updated = [*body(*nodes)]
        updated.insert(0, b.add(nodes[0], I64(step)))
        for node, first, later in zip(nodes, (start, *state), updated, strict=True):
            node.add_incoming(first, entry)
            node.add_incoming(later, b.block)
        b.branch(head).set_metadata("llvm.loop", self._leave_loop_alone())
        b.position_at_end(after)
        return nodes[1:]

    def cases(self, selector: Value, keys: Sequence[int]) -> Iterator[int]:
        """Yields each key with the builder inside that case of a switch."""
        b = self.b
        after = b.append_basic_block("after")
        switch = b.switch(selector, after)
        for key in keys:
            block = b.append_basic_block("case")
            switch.add_case(selector.type(key), block)
            b.position_at_end(block)
            yield key
            b.branch(after)
        b.position_at_end(after)

    def widen(self, bits: Value, code: int) -> Value:
        """A vector of float16, bfloat16 or float32 bit patterns, as float32."""
        b = self.b
        floats, words = like(bits, F32), like(bits, I32)
        if code == BFLOAT16:
            return b.bitcast(b.shl(b.zext(bits, words), filled(words, 16)), floats)
        if code != FLOAT16:
            return b.bitcast(bits, floats)
        if self._has_half:
            return b.fpext(b.bitcast(bits, like(bits, F16)), floats)
        wide = b.sext(bits, words)
        size = b.and_(wide, filled(words, 0x7FFF))
        special = b.icmp_signed(">=", size, filled(words, 0x7C00))
        rebias = b.select(special, filled(words, (255 - 31) << 23), filled(words, (127 - 15) << 23))
        normal = b.add(b.shl(size, filled(words, 13)), rebias)
        subnormal = b.bitcast(b.fmul(b.sitofp(size, floats), filled(floats, 2.0**-24)), words)
        magnitude = b.select(b.icmp_signed("<", size, filled(words, 0x400)), subnormal, normal)
        return b.bitcast(b.or_(magnitude, b.and_(wide, filled(words, -(1 << 31)))), floats)

    def _leave_loop_alone(self) -> Value:
        """Unrolling and vectorising these loops again would only add compile time."""
        module = self.b.module
        hints = [
            module.add_metadata(["llvm.loop.unroll.disable"]),
            module.add_metadata(["llvm.loop.isvectorized", I32(1)]),
        ]
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, *hints)
        return node

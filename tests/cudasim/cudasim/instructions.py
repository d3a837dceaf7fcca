"""One PTX instruction as one C statement. Registers hold raw bits; each instruction casts them."""

from __future__ import annotations

import re
import struct

TYPE = re.compile(r"[busf](8|16|32|64)|b?f16(x2)?|tf32|pred")
ROUNDING = {"rn": 0, "rz": 1, "rm": 2, "rp": 3}
TO_INTEGER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
COMPARE = {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "lo": "<",
    "ls": "<=",
    "hi": ">",
    "hs": ">=",
}
LOGIC = {"and": "&", "or": "|", "xor": "^"}
UNARY = {
    "rsqrt": "1 / __builtin_sqrt({})",
    "ex2": "__builtin_exp2({})",
    "lg2": "__builtin_log2({})",
    "sin": "__builtin_sin({})",
    "cos": "__builtin_cos({})",
    "tanh": "__builtin_tanh({})",
    "abs": "__builtin_fabs({})",
    "neg": "-{}",
    "sqrt": "__builtin_sqrt({})",
    "rcp": "1 / {}",
}
SPECIAL = {
    **{
        f"%{r}.{axis}": f"T->{r}[{i}]"
        for r in ("tid", "ntid", "ctaid", "nctaid")
        for i, axis in enumerate("xyz")
    },
    **{f"%{r}": f"T->{r}" for r in ("laneid", "warpid", "dynamic_smem_size")},
    "%lanemask_lt": "((1u << T->laneid) - 1)",
    "%lanemask_le": "((2u << T->laneid) - 1)",
    "%lanemask_gt": "(~1u << T->laneid)",
    "%lanemask_ge": "(~0u << T->laneid)",
    "%lanemask_eq": "(1u << T->laneid)",
    "%envreg1": "(T->grid_workspace >> 32)",
    "%envreg2": "(u32)T->grid_workspace",
    "WARP_SZ": "32",
    "%smid": "0",
    "%reserved_smem_offset_1": "SHARED_RESERVED",
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer"), "sim_clock()"),
}


class Unsupported(NotImplementedError):
    def __init__(self, statement: str) -> None:
        super().__init__(f"cudasim does not simulate this PTX: {' '.join(statement.split())}")


def c_name(name: str) -> str:
    return "v_" + name.replace("%", "R").replace("$", "S")


def width(type_: str) -> int:
    return 1 if type_ == "pred" else int(re.search(r"\d+", type_)[0]) * (2 if type_.endswith("x2") else 1)


def literal(text: str, type_: str) -> str:
    if text[:2].lower() in ("0f", "0d"):
        if (text[1] in "dD") == (width(type_) == 64) or type_[0] != "f":
            return f"0x{text[2:]}ull"
        text = repr(struct.unpack(">d" if text[1] in "dD" else ">f", bytes.fromhex(text[2:]))[0])
    if type_ in ("f32", "f64"):
        return f"0x{struct.pack('>f' if type_ == 'f32' else '>d', float(text)).hex()}ull"
    return f"{int(text.rstrip('U'), 0) % 2**64:#x}ull"


def _split(text: str) -> list[str]:
    return [part.strip() for part in re.findall(r"\s*(?:\{[^}]*\}|\([^)]*\)|[^,]+)", text) if part.strip()]


def _items(operand: str) -> list[str]:
    return _split(operand.strip("{}()"))


class Instruction:
    def __init__(
        self, text: str, addresses: dict[str, str], targets: dict[str, list[str]], frame: str
    ) -> None:
        """`frame` names the one array that holds all the local memory in reach, if there is one."""
        self.text, self.addresses, self.targets, self.frame = text, addresses, targets, frame
        self.guard, opcode, operands = re.match(r"(?:@(!?\S+)\s+)?([\w.:]+)\s*(.*)", text, re.S).groups()
        self.op, *self.flags = opcode.split(".")
        self.types = [flag for flag in self.flags if TYPE.fullmatch(flag)]
        self.type = self.types[-1] if self.types else "b32"
        self.args = _split(operands)
        self.rounding = ROUNDING.get(self.flag(ROUNDING), 0)

    def translate(self) -> str:
        method = getattr(self, f"op_{self.op}", None) or (self.real if "f" in self.type else self.integer)
        try:
            code = method()
        except (KeyError, ValueError, IndexError) as error:
            raise Unsupported(self.text) from error
        return f"if ({self.bits(self.guard)}) {{ {code} }}" if self.guard else f"{{ {code} }}"

    def flag(self, choices) -> str | None:
        return next((flag for flag in self.flags if flag in choices), None)

    # ---- operands ----

    def bits(self, operand: str, type_: str = "b32") -> str:
        if operand[0] == "!":
            return f"!{self.bits(operand[1:])}"
        if operand[0] in "-0123456789":
            return str(int(int(operand, 0) != 0)) if type_ == "pred" else literal(operand, type_)
        name, plus, offset = operand.replace(" ", "").partition("+")
        base = SPECIAL.get(name) or self.addresses.get(name) or c_name(name)
        return f"({base} + {offset}ll)" if plus else base

    def get(self, operand: str, type_: str | None = None, half: int = 0) -> str:
        type_ = type_ or self.type
        return self.decode(self.bits(operand, type_), type_, half)

    def decode(self, bits: str, type_: str, half: int = 0) -> str:
        if type_ == "f32":
            return f"F32(FTZ({bits}))" if "ftz" in self.flags else f"F32({bits})"
        if type_ == "f64":
            return f"F64({bits})"
        if "f16" in type_:
            part = f"(u16)({bits} >> {16 * half})"
            return f"(double)F32((u32){part} << 16)" if type_[0] == "b" else f"(double)sim_from_half({part})"
        return bits if type_ == "pred" else f"({'s' if type_[0] == 's' else 'u'}{width(type_)})({bits})"

    def encode(self, value: str, type_: str) -> str:
        if "f" not in type_:
            return self.decode(f"({value})", type_)
        if "sat" in self.flags:
            value = f"SAT({value})"
        if "relu" in self.flags:
            value = f"sim_min({value}, 0, 1, 1)"
        if "f16" in type_:
            return f"(u32)sim_to_{'bf16' if type_[0] == 'b' else 'half'}({value}, {self.rounding})"
        return (
            f"B64({value})"
            if type_ == "f64"
            else f"FTZ(B32({value}))"
            if "ftz" in self.flags
            else f"B32({value})"
        )

    def put(self, operand: str, bits: str) -> str:
        return "" if operand == "_" else f"{c_name(operand)} = {bits};"

    def result(self, value: str, type_: str | None = None) -> str:
        return self.put(self.args[0], self.encode(value, type_ or self.type))

    def pointer(self, operand: str, size: int, access: str) -> str:
        address = self.bits(operand.strip("[] "))
        space = self.space()
        if space == "local" and self.frame:
            return f"sim_local({address}, {size}, {self.frame}, sizeof {self.frame})"
        if space in ("param", "local"):
            return f"(void *)(u64){address}"
        return (
            f"sim_at({address}, {size}, SIM_{'GLOBAL' if space == 'const' else space.upper()}, SIM_{access})"
        )

    def space(self) -> str:
        spaces = (flag.split(":")[0] for flag in self.flags)
        return next((s for s in spaces if s in ("global", "shared", "param", "local", "const")), "generic")

    # ---- arithmetic ----

    def real(self) -> str:
        halves = [self._real(half) for half in range(2 if self.type.endswith("x2") else 1)]
        return self.put(self.args[0], " << 16 | ".join(self.encode(h, self.type) for h in reversed(halves)))

    def _real(self, half: int) -> str:
        values = [self.get(arg, half=half) for arg in self.args[1:]]
        a, b, c = ([*values, "0", "0"])[:3]
        op = self.op
        if self.rounding and "16" not in self.type:
            op, a, b = {"sub": ("add", a, f"-{b}"), "rcp": ("div", "1", a), "mad": ("fma", a, b)}.get(
                op, (op, a, b)
            )
            code = ["fma", "div", "sqrt", "add", "mul"].index(op)
            return f"sim_rounded({self.rounding}, {code}, {int(self.type == 'f64')}, {a}, {b}, {c})"
        if op in UNARY:
            return UNARY[op].format(a)
        if op in ("min", "max"):
            return f"sim_min({a}, {b}, {int('NaN' in self.flags)}, {int(op == 'max')})"
        fma = f"__builtin_fma{'f' if self.type == 'f32' else ''}({a}, {b}, {c})"
        return {
            "add": f"{a} + {b}",
            "sub": f"{a} - {b}",
            "mul": f"{a} * {b}",
            "div": f"{a} / {b}",
            "fma": fma,
            "mad": fma,
            "copysign": f"__builtin_copysign({b}, {a})",
        }[op]

    def integer(self) -> str:
        op, bits, signed = self.op, width(self.type), int(self.type[0] == "s")
        a, b, c, d = ([self.get(arg) for arg in self.args[1:]] + ["0"] * 4)[:4]
        count = f"(u32){self.bits(self.args[2])}" if len(self.args) > 2 else "0"
        if op in ("mul24", "mad24"):
            a, b = (f"((s64)({self.type})({x} << 8) >> 8)" for x in (a, b))
            return self.result(f"({a} * {b} >> {16 * ('hi' in self.flags)}) + {c}")
        if op == "dp4a":
            terms = (
                f"({self.types[0][0]}8)({a} >> {n}) * ({self.type[0]}8)({b} >> {n})" for n in (0, 8, 16, 24)
            )
            return self.result(" + ".join([c, *terms]))
        if op in ("mul", "mad", "madc"):
            product = f"({'s' if signed else 'u'}{2 * bits}){a} * {b}"
            if "wide" in self.flags:
                wide = f"{self.type[0]}{2 * bits}"
                return self.result(f"{product} + {self.get(self.args[3], wide) if op == 'mad' else 0}", wide)
            op, a, b = "addc" if op == "madc" else "add", f"({product}) >> {bits * ('hi' in self.flags)}", c
        if op in ("add", "sub", "addc", "subc"):
            sign = "+" if op.startswith("add") else "-"
            total = f"(u{bits})({a}) {sign} (u{bits}){b}" + (f" {sign} carry" if op.endswith("c") else "")
            if "cc" in self.flags:
                return f"u128 t = (u128){total}; carry = t >> {bits} & 1; {self.result('t')}"
            return self.result(total)
        if op in ("popc", "clz", "bfind"):
            x = f"(u64)({a} < 0 ? ~{a} : {a})"
            top = f"({x} ? 63 - __builtin_clzll({x}) : -1)"
            found = f"{x} ? {bits - 1} - {top} : -1" if "shiftamt" in self.flags else top
            return self.result(
                {"popc": f"__builtin_popcountll({a})", "clz": f"{bits - 1} - {top}", "bfind": found}[op],
                "u32",
            )
        if op in LOGIC:
            return self.result(f"{a} {LOGIC[op]} {b}")
        if op == "lop3":
            terms = (
                " & ".join(("" if i >> (2 - k) & 1 else "~") + x for k, x in enumerate((a, b, c)))
                for i in range(8)
                if int(self.args[4], 0) >> i & 1
            )
            return self.result(" | ".join(terms) or "0")
        if op == "shf":
            n = f"({c} & 31)" if "wrap" in self.flags else f"({c} < 32 ? {c} : 32)"
            return self.result(
                f"((u64){b} << 32 | {a}) " + (f"<< {n} >> 32" if "l" in self.flags else f">> {n}")
            )
        if op == "prmt" and len(self.flags) > 1:
            raise Unsupported(self.text)
        return self.result(
            {
                "div": f"{b} ? ({'s' if signed else 'u'}128){a} / {b} : -1"
                if bits == 64
                else f"{b} ? (s64){a} / {b} : -1",
                "rem": f"{b} ? ({'s' if signed else 'u'}128){a} % {b} : -1"
                if bits == 64
                else f"{b} ? (s64){a} % {b} : -1",
                "abs": f"{a} < 0 ? -{a} : {a}",
                "neg": f"-{a}",
                "cnot": f"!{a}",
                "sad": f"{c} + ({a} < {b} ? {b} - {a} : {a} - {b})",
                "not": f"!{a}" if self.type == "pred" else f"~{a}",
                "min": f"{a} < {b} ? {a} : {b}",
                "max": f"{a} > {b} ? {a} : {b}",
                "shl": f"{count} < {bits} ? (u64){a} << {count} : 0",
                "shr": f"{count} < {bits} ? {a} >> {count} : {a} < 0 ? -1 : 0",
                "prmt": f"sim_prmt({a}, {b}, {c})",
                "brev": f"sim_brev({a}, {bits})",
                "bfe": f"sim_bfe({a}, {b}, {c}, {bits}, {signed})",
                "bfi": f"sim_bfi({a}, {b}, {c}, {d}, {bits})",
            }[op]
        )

    def _comparison(self, half: int = 0) -> str:
        a, b = self.get(self.args[1], half=half), self.get(self.args[2], half=half)
        how, unordered = self.flags[0], f"__builtin_isunordered({a}, {b})"
        if "f" not in self.type:
            return f"({a} {COMPARE[how]} {b})"
        if how in ("num", "nan"):
            return ("!" if how == "num" else "") + unordered
        return (
            f"({unordered} || {a} {COMPARE[how[:2]]} {b})"
            if how[2:]
            else f"(!{unordered} && {a} {COMPARE[how]} {b})"
        )

    def _combined(self, test: str) -> str:
        logic = self.flag(LOGIC)
        return f"({test} {LOGIC[logic]} {self.bits(self.args[3], 'pred')})" if logic else test

    def op_setp(self) -> str:
        first, _, second = self.args[0].replace(" ", "").partition("|")
        other = self._comparison(1) if self.type.endswith("x2") else f"!{self._comparison()}"
        return (
            f"u8 t = {self._combined(self._comparison())};"
            + (self.put(second, self._combined(other)) if second else "")
            + self.put(first, "t")
        )

    def op_set(self) -> str:
        to, halves = self.types[0], 2 if self.type.endswith("x2") else 1
        true = self.encode("1", to) if "f" in to else f"{2 ** (width(to) // halves) - 1}u"
        parts = (f"({self._combined(self._comparison(h))} ? {true} : 0u) << {16 * h}" for h in range(halves))
        return self.put(self.args[0], " | ".join(parts))

    def op_testp(self) -> str:
        x = self.get(self.args[1])
        test = {
            "finite": "isfinite({0})",
            "infinite": "isinf({0}) != 0",
            "notanumber": "isnan({0})",
            "number": "isnan({0}) == 0",
            "normal": "isnormal({0}) || {0} == 0",
        }[self.flags[0]]
        return self.put(self.args[0], "__builtin_" + test.format(x))

    def op_selp(self) -> str:
        d, a, b, c = self.args
        return self.put(d, f"{self.bits(c, 'pred')} ? {self.bits(a, self.type)} : {self.bits(b, self.type)}")

    def op_cvt(self) -> str:
        to, source = self.types
        value = self.get(self.args[1], source)
        if to == "tf32":
            bits = self.bits(self.args[1], "f32")
            nudge = (
                "0x1000" if "rna" in self.flags else "0" if self.rounding else f"0xfff + ({bits} >> 13 & 1)"
            )
            return self.put(self.args[0], f"({bits} + {nudge}) & ~0x1fff")
        if to.endswith("x2"):
            return self.put(
                self.args[0],
                f"{self.encode(value, to)} << 16 | {self.encode(self.get(self.args[2], source), to)}",
            )
        if whole := self.flag(TO_INTEGER):
            value = f"__builtin_{TO_INTEGER[whole]}({value})"
        if "f" not in to and ("f" in source or "sat" in self.flags):
            value = f"sim_to_int({value}, {width(to)}, {int(to[0] == 's')})"
        elif to == "f32" and self.rounding:
            value = f"sim_rounded({self.rounding}, 5, 0, {value}, 0, 0)"
        return self.result(value, to)

    # ---- moving data ----

    def op_mov(self) -> str:
        to, source = self.args
        if to[0] == "{":
            step = width(self.type) // len(_items(to))
            return f"u64 t = {self.bits(source)};" + "".join(
                self.put(p, f"t >> {step * i}") for i, p in enumerate(_items(to))
            )
        if source[0] == "{":
            step = width(self.type) // len(_items(source))
            return self.put(
                to,
                " | ".join(
                    f"(u64)(u{step}){self.bits(p)} << {step * i}" for i, p in enumerate(_items(source))
                ),
            )
        return self.put(to, self.bits(source, self.type))

    def op_cvta(self) -> str:
        shift = f" {'-' if 'to' in self.flags else '+'} T->shared_window" if self.space() == "shared" else ""
        return self.put(self.args[0], self.bits(self.args[1]) + shift)

    def op_isspacep(self) -> str:
        test = {"shared": "", "global": "!"}[self.space()]
        return self.put(self.args[0], f"{test}({self.bits(self.args[1])} - T->shared_window < 1 << 20)")

    def _cells(self, operand: str, count: int, access: str) -> str:
        bits = width(self.type)
        # A volatile shared access is the old way to order a warp: it is no race, and waits its turn.
        ordered = self.flag(("volatile", "acquire", "relaxed", "release"))
        spin = (
            "sim_spin();" if ordered and access == "READ" and self.space() not in ("local", "param") else ""
        )
        access = (
            "POLL" if ordered == "acquire" else "ATOMIC" if ordered and self.space() == "shared" else access
        )
        pointer = self.pointer(operand, count * bits // 8, access)
        spin += "sim_acquire();" * ("acquire" in self.flags)
        return f"{spin}{'s' if self.type[0] == 's' else 'u'}{bits} *m = {pointer};"

    def op_ld(self) -> str:
        parts = _items(self.args[0])
        return self._cells(self.args[1], len(parts), "READ") + "".join(
            self.put(p, f"m[{i}]") for i, p in enumerate(parts)
        )

    op_ldu = op_ld

    def op_st(self) -> str:
        parts = _items(self.args[1])
        if self.flags == ["shared", self.type]:
            bits, value, address = (
                width(self.type),
                self.bits(parts[0], self.type),
                self.bits(self.args[0].strip("[] ")),
            )
            return f"*(u{bits} *)sim_shared_store({address}, {bits // 8}, {value}) = {value};"
        stores = "".join(f"m[{i}] = {self.bits(p, self.type)};" for i, p in enumerate(parts))
        return self._cells(self.args[0], len(parts), "WRITE") + stores

    def op_atom(self) -> str:
        to, where, value, *rest = self.args
        how, code = self.flag(("add", "min", "max", "inc", "dec", "exch", "cas", *LOGIC)), ""
        values = _items(value)
        for i, (old, operand) in enumerate(zip(_items(to) * len(values), values)):
            halves = []
            for half in range(2 if self.type.endswith("x2") else 1):
                a, b = self.decode(f"m[{i}]", self.type, half), self.get(operand, half=half)
                new = (
                    f"{a} {LOGIC[how]} {b}"
                    if how in LOGIC
                    else {
                        "add": f"{a} + {b}",
                        "min": f"{a} < {b} ? {a} : {b}",
                        "max": f"{a} > {b} ? {a} : {b}",
                        "inc": f"{a} >= {b} ? 0 : {a} + 1",
                        "dec": f"!{a} || {a} > {b} ? {b} : {a} - 1",
                        "exch": b,
                        "cas": f"{a} == {b} ? {self.get(rest[0]) if rest else 0} : {a}",
                    }[how]
                )
                halves.insert(0, self.encode(new, self.type))
            code += f"{{ u64 t = m[{i}]; m[{i}] = {' << 16 | '.join(halves)}; {self.put(old, 't')} }}"
        size = width(self.type)
        acquire = "sim_acquire();" * (how == "cas")
        return (
            f"{acquire}u{size} *m = {self.pointer(where, len(values) * size // 8, 'ATOMIC')};{code}{acquire}"
        )

    def op_red(self) -> str:
        self.args.insert(0, "_")
        return self.op_atom()

    def op_cp(self) -> str:
        if self.flags[1] in ("ca", "cg"):
            to, source, size, *rest = (self.bits(arg.strip("[] ")) for arg in self.args)
            return f"sim_copy_async({to}, {source}, {size}, {rest[0] if rest else size});"
        return {
            "commit_group": "sim_copy_commit();",
            "wait_all": "sim_copy_commit(); sim_copy_wait(0);",
            "wait_group": f"sim_copy_wait({self.args[0] if self.args else 0});",
        }[self.flags[1]]

    def op_fence(self) -> str:
        return ""

    op_membar = op_prefetch = op_nanosleep = op_fence

    # ---- control ----

    def op_bra(self) -> str:
        return f"goto {c_name(self.args[0])};"

    def op_brx(self) -> str:
        cases = "".join(f"case {i}: goto {c_name(t)};" for i, t in enumerate(self.targets[self.args[1]]))
        return f"switch ({self.bits(self.args[0])}) {{ {cases} }}"

    def op_ret(self) -> str:
        return "return;"

    op_exit = op_ret

    def op_trap(self) -> str:
        return 'sim_fail("the kernel trapped");'

    def op_call(self) -> str:
        name = next(arg for arg in self.args if arg[0] != "(")
        if name[0] == "%":
            raise Unsupported(self.text)
        passed = [c_name(p) for arg in self.args if arg[0] == "(" for p in _items(arg)]
        return f"{c_name(name)}({', '.join(['T', *passed])});"

    # ---- collectives ----

    def op_bar(self) -> str:
        args = [self.bits(arg) for arg in self.args]
        if "warp" in self.flags:
            return f"sim_warp(W_SYNC, {args[0]}, 0, 0);"
        if "red" in self.flags:
            vote, outcome = {"popc": ("", "n"), "or": ("", "n > 0"), "and": ("!", "!n")}[
                self.flag(("popc", "or", "and"))
            ]
            return f"u32 n = sim_barrier({args[1]}, 0, {vote}{args[-1]});{self.put(self.args[0], outcome)}"
        if "sync" not in self.flags:
            raise Unsupported(self.text)
        return f"sim_barrier({args[0]}, {args[1] if args[1:] else 0}, 0);"

    op_barrier = op_bar

    def _warp(self, op: str, mask: str, inputs: list[str], outputs: list[str]) -> str:
        code = f"u32 in[] = {{{', '.join(inputs)}}}, out[33]; sim_warp({op}, {mask}, in, out);"
        return code + "".join(self.put(name, f"out[{i}]") for i, name in enumerate(outputs))

    def op_shfl(self) -> str:
        *inputs, mask = (self.bits(arg) for arg in self.args[1:])
        mode = self.flag(("idx", "up", "down", "bfly"))
        return self._warp(f"W_SHFL_{mode.upper()}", mask, inputs, self.args[0].replace(" ", "").split("|"))

    def _fold(self, first: str, step: str) -> str:
        gather = self._warp("W_GATHER", self.bits(self.args[2]), [self.bits(self.args[1], self.type)], [])
        return f"{gather}u32 t = {first}; for (int i = 0; i < 32; i++) if (out[32] >> i & 1) t = {step};"

    def op_vote(self) -> str:
        outcome = {"ballot": "t", "any": "t != 0", "all": "t == out[32]", "uni": "!t || t == out[32]"}
        return self._fold("0", "t | out[i] << i") + self.put(self.args[0], outcome[self.flag(outcome)])

    def op_redux(self) -> str:
        t, x = self.decode("t", self.type), self.decode("out[i]", self.type)
        steps = {
            "add": "t + out[i]",
            "min": f"{x} < {t} ? out[i] : t",
            "max": f"{x} > {t} ? out[i] : t",
            **{name: f"t {sign} out[i]" for name, sign in LOGIC.items()},
        }
        how = self.flag(steps)
        return self._fold("0" if how in ("add", "xor") else "in[0]", steps[how]) + self.put(self.args[0], "t")

    def op_activemask(self) -> str:
        return self.put(self.args[0], "sim_active_lanes(__LINE__)")

    def op_match(self) -> str:
        to, _, agreed = self.args[0].replace(" ", "").partition("|")
        code = "u32 t = ~0u, all;"
        for shift in range(0, width(self.type), 32):
            gather = self._warp(
                "W_GATHER", self.bits(self.args[2]), [f"{self.bits(self.args[1])} >> {shift}"], []
            )
            code += f"{{ {gather}t &= all = out[32]; "
            code += "for (int i = 0; i < 32; i++) if (out[i] != in[0]) t &= ~(1u << i); }"
        return (
            code
            + self.put(to, "t" if "any" in self.flags else "t == all ? t : 0")
            + self.put(agreed or "_", "t == all")
        )

    def op_mma(self) -> str:
        shape = next(flag for flag in self.flags if flag.startswith("m16n8k"))
        if self.types[0] != "f32" or self.types[1] not in ("f16", "bf16", "tf32") or self.flags[0] != "sync":
            raise Unsupported(self.text)
        d, a, b, c = map(_items, self.args)
        padded = [self.bits(x) for x in (a + ["0"] * 2)[:4] + ([*b, "0"])[:2]] + [
            self.bits(x, "f32") for x in c
        ]
        return self._warp("W_MMA", "~0u", [f"MMA_{self.types[1].upper()}", shape[6:], *padded], d)

    def op_ldmatrix(self) -> str:
        parts = _items(self.args[0])
        address = self.bits(self.args[1].strip("[] ")) + (
            "" if self.space() == "shared" else " - T->shared_window"
        )
        return self._warp(
            "W_LDMATRIX", "~0u", [address, str(len(parts)), str(int("trans" in self.flags))], parts
        )

    def op_movmatrix(self) -> str:
        return self._warp("W_MOVMATRIX", "~0u", [self.bits(self.args[1])], [self.args[0]])

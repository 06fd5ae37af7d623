"""Reads a compiled kernel's machine code: its main loop, its barriers, and races with asynchronous products."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_LINE = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(?P<name>[\w.]+)\s*(?P<operands>[^;]*);")
_REGISTER = re.compile(r"R(\d+)")
_PREDICATE = re.compile(r"!?U?P(\d+|T)")
#: These begin with a register that they only read.
_READERS = ("BAR", "BRX", "NANOSLEEP", "WARPSYNC")


class Instruction(NamedTuple):
    name: str  # with its modifiers, as in LDS.128
    operands: list[str]

    @property
    def is_product(self):
        return "MMA" in self.name.split(".")[0]

    def written_registers(self):
        """An instruction's results come first, and a predicate may stand before the register."""
        operation, *modifiers = self.name.split(".")
        if operation in _READERS or operation.endswith(("SETP", "GMMA")):
            return set()
        operands = self.operands[1:] if self.operands and _PREDICATE.fullmatch(self.operands[0]) else self.operands
        first = _REGISTER.fullmatch(operands[0]) if operands else None
        if first is None:
            return set()
        if "128" in modifiers or (operation == "LDSM" and "4" in modifiers):
            count = 4
        elif {"64", "WIDE"} & set(modifiers) or operation == "CS2R" or (operation == "LDSM" and "2" in modifiers):
            count = 2
        else:
            count = 1
        return set(range(int(first[1]), int(first[1]) + count))


class MachineCode:
    def __init__(self, listing):
        self.instructions, self.loops, labels = [], [], {}
        for line in listing.splitlines():
            if line.startswith(".L_"):
                labels[line.rstrip(":")] = len(self.instructions)
            elif found := _LINE.match(line):
                self.instructions.append(Instruction(found["name"], found["operands"].strip().split(", ")))
                target = re.search(r"\.L_\w+", found["operands"])
                if found["name"].startswith("BRA") and target and target[0] in labels:
                    self.loops.append(self.instructions[labels[target[0]] :])

    @classmethod
    def of(cls, binary):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
            return cls(subprocess.run(command, check=True, capture_output=True, text=True).stdout)

    def main_loop(self):
        """The innermost loop that multiplies."""
        return min((loop for loop in self.loops if any(step.is_product for step in loop)), key=len)

    def product_loops(self):
        """All loops that multiply and have no such loop inside."""
        loops = [loop for loop in self.loops if any(step.is_product for step in loop)]
        steps = [set(map(id, loop)) for loop in loops]
        return [loop for loop, own in zip(loops, steps, strict=True) if not any(other < own for other in steps)]

    def races(self, loop=None):
        """Returns the instructions that overwrite a register which a `wgmma` may still be reading.

        A `wgmma` can take its left operand from four registers, and reads them until a wait has retired its group.
        The loop is followed twice, since a product may still run when the next iteration begins.
        """
        found, closed_groups, open_group = [], [], set()
        for step in (loop or self.main_loop()) * 2:
            if "GMMA" in step.name:
                if left := _REGISTER.fullmatch(step.operands[1]):
                    open_group.update(range(int(left[1]), int(left[1]) + 4))
                if step.operands[-1] == "gsb0":
                    closed_groups.append(open_group)
                    open_group = set()
            elif step.name.startswith("WARPGROUP.DEPBAR"):
                while len(closed_groups) > int(step.operands[1], 16):
                    closed_groups.pop(0)
            elif step.written_registers() & open_group.union(*closed_groups):
                found.append(step)
        return found


def count(instructions, name):
    return sum(step.name.startswith(name) for step in instructions)

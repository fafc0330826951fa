"""Finding the entries of a tuple that a function in numba's IR never reads."""

from collections import defaultdict

from numba.core import ir


class VariableUses:
    """The statements that read each variable. Every answer errs towards "it is read"."""

    def __init__(self, function: ir.FunctionIR) -> None:
        self._readers: defaultdict[str, list[ir.Stmt]] = defaultdict(list)
        for statement in (s for block in function.blocks.values() for s in block.body):
            source = statement.value if isinstance(statement, ir.Assign) else statement
            if isinstance(source, ir.Var):
                self._readers[source.name].append(statement)
            elif isinstance(source, ir.Inst):
                for variable in source.list_vars():
                    self._readers[variable.name].append(statement)

    def _list_final_readers(self, name: str) -> list[ir.Stmt]:
        """Return the statements that read the variable or a copy of it, except those that copy."""
        readers, pending, visited = [], [name], {name}
        while pending:
            for statement in self._readers[pending.pop()]:
                source = statement.value if isinstance(statement, ir.Assign) else None
                operation = source.op if isinstance(source, ir.Expr) else None
                if not (isinstance(source, ir.Var) or operation in ("phi", "exhaust_iter")):
                    readers.append(statement)
                elif statement.target.name not in visited:
                    visited.add(statement.target.name)
                    pending.append(statement.target.name)
        return readers

    def reads_first_of_pair(self, name: str) -> bool:
        """Return whether entry 0 of the pair in the variable `name` may be read."""
        for statement in self._list_final_readers(name):
            source = statement.value if isinstance(statement, ir.Assign) else None
            if not (isinstance(source, ir.Expr) and source.op == "static_getitem"):
                return True
            if source.index not in (1, -1) and self._list_final_readers(statement.target.name):
                return True
        return False

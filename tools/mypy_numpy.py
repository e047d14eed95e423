"""A mypy plugin that infers each argument of a NumPy function or operator once, as if it had a variable of its own.

NumPy's functions have dozens of overloads, and mypy infers the arguments again for each, so a nested expression takes
time that is exponential in its depth: seconds for one line.
"""

import gc

from mypy.nodes import CallExpr, ComparisonExpr, IndexExpr, OpExpr, UnaryExpr
from mypy.plugin import Plugin

_COSTLY = CallExpr, ComparisonExpr, IndexExpr, OpExpr, UnaryExpr


class ArgumentsOnce(Plugin):
    def __init__(self, options):
        super().__init__(options)
        self._first_overloads = {}

    def _infer(self, context):
        """Fix the arguments' types. This is called for each overload, whenever mypy checks the call."""
        signature, checker = context.default_signature, context.api.expr_checker
        overload = signature.arg_names, signature.arg_types, signature.ret_type
        for argument in (each for some in context.args for each in some if isinstance(each, _COSTLY)):
            # A call is checked again in a loop, or as an argument. Types may have changed, and errors count anew.
            if self._first_overloads.setdefault((argument, signature.name), overload) == overload:
                checker.type_overrides.pop(argument, None)
                checker.type_overrides[argument] = checker.accept(argument)
        return signature

    def get_function_signature_hook(self, fullname):
        return self._infer if fullname.startswith("numpy.") else None

    get_method_signature_hook = get_function_signature_hook


def plugin(version):
    gc.set_threshold(0)  # nearly all that mypy allocates stays in use, so collections only take time
    return ArgumentsOnce

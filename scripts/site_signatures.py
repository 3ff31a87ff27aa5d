"""A Griffe extension, for the signatures that `keywords_of` spells out when the package loads."""

import inspect
import pkgutil
import re

import griffe


def _text(annotation: object) -> str:
    """Without the modules, as in `Lowering` for `workbench.api.objects.lowering.Lowering`."""
    return re.sub(r"\b(?:\w+\.)+", "", inspect.formatannotation(annotation))


class RealSignatures(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        is_open = any(p.kind is griffe.ParameterKind.var_keyword for p in func.parameters)
        if not (is_open and func.parent and func.parent.is_module):
            return
        real = pkgutil.resolve_name(func.path)
        if "__signature__" not in vars(real):
            return
        parameters = (
            griffe.Parameter(
                p.name,
                annotation=_text(p.annotation),
                kind=griffe.ParameterKind[p.kind.name.lower()],
                default=None if p.default is p.empty else repr(p.default),
            )
            for p in inspect.signature(real).parameters.values()
        )
        func.parameters = griffe.Parameters(*parameters)
        func.docstring = griffe.Docstring(real.__doc__, parent=func, parser="google")

"""Mends to Triton's interpreter, which runs the kernels where there is no GPU."""

from triton.runtime import interpreter


def mend():
    patch_tensor, call = interpreter._patch_lang_tensor, interpreter.InterpretedFunction.__call__
    prepared = set()

    def patch_with_index(tensor, scope):
        """Triton 3.6 takes `int()` of a vector for each `range`, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call_prepared(self, *args, **kwargs):
        """Triton prepares the language for each call of a helper, which is a third of its time."""
        if self in prepared:
            return self.rewrite()(*args, **kwargs)
        prepared.add(self)
        return call(self, *args, **kwargs)

    interpreter._patch_lang_tensor = patch_with_index
    interpreter.InterpretedFunction.__call__ = call_prepared

"""Lets a subclass of a torch.nn layer pass the checks that compare a module's exact type."""

from abc import ABCMeta


class Substitute(ABCMeta):
    """A metaclass that makes a class compare and hash equal to the torch.nn class that it names as `_original`.

    `torch.ao.quantization` looks up `type(module)` in tables of torch.nn's classes, and much other code tests
    `type(module) == torch.nn.LSTM`. Both would silently skip an ordinary subclass. Further subclasses are ordinary.
    """

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_original", cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_original", cls))

    # ABCMeta is the base so that users can mix in abstract classes. Its caches would confuse the two equal classes.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__

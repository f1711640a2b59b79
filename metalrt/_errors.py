"""The exceptions for failures of a device, as opposed to bad arguments."""


class MetalRTError(RuntimeError):
    """A device failed, or was used in a state that does not allow the call."""


class NoDeviceError(MetalRTError):
    """The device does not exist here, or was opened before this process forked."""


class AllocationError(MetalRTError, MemoryError):
    """The device could not supply the memory. It stays usable."""


class CompileError(MetalRTError):
    """A shader was refused. The message holds the compiler's log."""


class ExecutionError(MetalRTError):
    """Queued work failed, and whatever it should have written is unreliable."""


class CaptureError(MetalRTError):
    """The call cannot be recorded into a graph."""

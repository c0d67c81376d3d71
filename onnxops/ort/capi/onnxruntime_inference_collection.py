from ..interface import InferenceSession, IOBinding, OrtDevice, OrtValue

Session = InferenceSession
__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]

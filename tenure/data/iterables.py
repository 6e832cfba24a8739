from tenure.data.streamed import twins_refusal

__all__ = ["twins_refusal"]

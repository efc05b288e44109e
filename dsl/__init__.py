"""The language: tensor expressions, schedule steps, intrinsics and lowering."""

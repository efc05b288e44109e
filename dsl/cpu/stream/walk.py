from tilewright.dsl.expr.indices import step_of, variables_for

__all__ = ["step_of", "variables_for"]

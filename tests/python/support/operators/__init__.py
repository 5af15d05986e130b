"""Every public operator, with random valid calls of it and a check of any call that it accepts."""

from support.operators import attention, caches, conversions, products, residual

OPERATORS = {
    operator.name: operator
    for family in (conversions, products, caches, attention, residual)
    for operator in family.OPERATORS
}

/* Numbers that depend on a call's sizes, as the postfix programs of problems/sizes.py. */
#ifndef TILEWRIGHT_FORMULA_H
#define TILEWRIGHT_FORMULA_H

#include <stdint.h>

enum { TW_END, TW_NUMBER, TW_ARGUMENT, TW_ADD, TW_MULTIPLY, TW_DIVIDE, TW_MAX, TW_MIN };

/* The value of the program at *program, which moves on to the next. Results saturate. */
static inline int64_t tw_evaluate(const int64_t **program, void *const *arguments) {
    int64_t stack[256], *top = stack, op;
    while ((op = *(*program)++) != TW_END) {
        if (op == TW_NUMBER || op == TW_ARGUMENT) {
            int64_t word = *(*program)++;
            *++top = op == TW_NUMBER ? word : *(const int64_t *)arguments[word];
            continue;
        }
        int64_t b = *top--, a = *top;
        if (op == TW_ADD && __builtin_add_overflow(a, b, top)) *top = INT64_MAX;
        if (op == TW_MULTIPLY && __builtin_mul_overflow(a, b, top)) *top = INT64_MAX;
        if (op == TW_DIVIDE) *top = a / b - (a % b < 0);
        if (op == TW_MAX) *top = a > b ? a : b;
        if (op == TW_MIN) *top = a < b ? a : b;
    }
    return *top;
}

#endif

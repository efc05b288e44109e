/* A bundle is this one translation unit, in which only the public functions are not static.
   Export writes kernels.h, and puts the bundle's name in place of the prefix of public names. */
#define TW_LINKAGE static
#include "runtime.c"

#include "bundle.h"
#include "tables.h"

#include "kernels.h"

#include "cpu.c"
#include "lookup.c"
#include "sizes.c"

#include "find.c"

#include "device.c"

#include "call.c"
#include "self_check.c"

#include "weights.c"

#include "context.c"

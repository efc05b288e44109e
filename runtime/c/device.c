/* What a bundle asks of a GPU's driver. Functions that give an int give the driver's error.
   A copy on a stream may end later; with none, it ends before it returns. A CPU's bundle calls none
   of this, and takes CUDA's only to compile. */

#if ON_OPENCL
#include "device_opencl.c"
#else
#include "device_cuda.c"
#endif

/* Make current the device that holds `memory`, in code that serves CPUs too. */
static bundle_status enter(const void *memory) {
    return ON_DEVICE ? from_driver(enter_device(memory)) : BUNDLE_OK;
}

static void leave(void) {
    if (ON_DEVICE) leave_device(0);
}

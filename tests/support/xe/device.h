/* Between the emulated device and the kernels that it has built. */
extern "C" {
struct xe_slot {
    alignas(8) char bytes[64];
};

extern int xe_item, xe_lanes, xe_least_lanes;
extern long xe_group, xe_groups;

void xe_require(bool holds, const char* rule);
bool xe_in_one_buffer(const void* start, long bytes);

/* Each waits until all of the work-group, or of the sub-group, has come to that line of source. */
void xe_barrier(int line);
const xe_slot* xe_exchange(int line, const void* own, int bytes); /* what each lane gave */
}

// Greedy NMS over ordered boxes, in linear memory. Define WIDE for float64 boxes, and IOS or PLUS_ONE for
// those variants of the overlap.
//
// One warp decides one box. It looks through the better boxes of its window, and waits for the verdict of each
// that overlaps enough. A long image is taken a window at a time: `file_kept` puts each window's kept boxes in
// a hash grid, which later windows search first.
//
// The host fills all scratch memory with -1, so counters hold one less than their count.

#ifdef WIDE
typedef double real;
#define TINY_AREA 1e-290
#else
typedef float real;
#define TINY_AREA 1e-28
#endif
typedef long long int64;
typedef unsigned long long uint64;

#define UNDECIDED (-1)
#define KEPT (-2)
#define SKIPPED (-3)
#define NO_SUPPRESSOR 0x7fffffff
#define ALL_LANES 0xffffffffu
#define TOP_RUNG 900  // sizes step by four from rung to rung, and 1 is on rung 450
#define LOADS 4       // boxes a lane has in flight

// CuPy compiles with flush to zero, which would change the IoU of tiny boxes. Inline PTX is not subject to
// that, and an operation with an explicit rounding mode is never fused with another.
#if defined(__CUDA_ARCH__) && !defined(WIDE)
#define OPERATION(name, instruction, plain)                           \
    __device__ inline real name(real a, real b) {                     \
        real r;                                                       \
        asm(instruction ".f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); \
        return r;                                                     \
    }
__device__ inline double widen(real a) {
    double r;
    asm("cvt.f64.f32 %0, %1;" : "=d"(r) : "f"(a));
    return r;
}
__device__ inline bool positive(real a) { return __float_as_int(a) > 0; }
#else
#define OPERATION(name, instruction, plain) \
    __device__ inline real name(real a, real b) { return plain; }
__device__ inline double widen(real a) { return a; }
__device__ inline bool positive(real a) { return a > 0; }
#endif
OPERATION(plus, "add.rn", a + b)
OPERATION(minus, "sub.rn", a - b)
OPERATION(times, "mul.rn", a * b)
OPERATION(over, "div.rn", a / b)
OPERATION(least, "min", a < b ? a : b)
OPERATION(most, "max", a > b ? a : b)

struct alignas(16) Box {
    real x1, y1, x2, y2;
};

// The kept boxes of a long image's earlier windows.
struct Index {
    int filed;               // boxes in `list`
    int counted;             // kept boxes that count towards the image's limit
    int highest[2];          // rung in use, on each axis
    int lowest_inverted[2];  // TOP_RUNG less the lowest rung in use
    int used[64 * 64];       // by pair of rungs; two pairs that share an entry only cost a look
};

// Not positive where there is a gap.
__device__ inline real length(real low, real high) {
#ifdef PLUS_ONE
    return positive(minus(low, high)) ? 0 : plus(minus(high, low), 1);
#else
    return minus(high, low);
#endif
}

__device__ inline real area_of(const Box& box) { return times(length(box.x1, box.x2), length(box.y1, box.y2)); }

// Any other box has an IoU of 0 or NaN with every box.
__device__ inline bool has_area(const Box& box) {
    double area = widen(area_of(box));
    return positive(length(box.x1, box.x2)) && area > 0 && area <= 1.7976931348623157e308;
}

__device__ inline bool suppresses(const Box& a, const Box& b, double threshold) {
    real width = length(most(a.x1, b.x1), least(a.x2, b.x2));
    real height = length(most(a.y1, b.y1), least(a.y2, b.y2));
    if (!positive(width) || !positive(height)) return false;
    real shared = times(width, height);
#ifdef IOS
    const real whole = least(area_of(a), area_of(b));
#else
    const real whole = minus(plus(area_of(a), area_of(b)), shared);
#endif
    return widen(over(shared, whole)) > threshold;
}

__device__ inline int rung_of(double size) {
    int exponent = (int)(__double_as_longlong(size) >> 52) - 1023;
    return min(max((exponent >> 1) + TOP_RUNG / 2, 0), TOP_RUNG);
}

// The top rung has no longest size.
__device__ inline double longest_on(int rung) {
    return __longlong_as_double(rung == TOP_RUNG ? 2047ll << 52 : (int64)(2 * rung - TOP_RUNG + 2 + 1023) << 52);
}

// Never falls as the coordinate rises, which is all that exactness needs.
__device__ inline int64 cell_of(double coordinate, int rung, double half_core) {
    if (rung == TOP_RUNG) return 0;
    double cell = coordinate / (longest_on(rung) * half_core);
    return (int64)(cell > 1e18 ? 1e18 : cell < -1e18 ? -1e18 : cell);
}

__device__ inline int64 bucket_of(int group, int rung_x, int rung_y, int64 x, int64 y, int64 bucket_bits) {
    uint64 level = ((uint64)group << 20) + (rung_x << 10) + rung_y;
    uint64 mixed = x * 0x9E3779B97F4A7C15ull + y * 0xC2B2AE3D27D4EB4Full + level * 0x2545F4914F6CDD1Dull;
    return ((mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9ull) >> (64 - bucket_bits);
}

__device__ inline int lowest_in_warp(int value) {
    for (int step = 16; step; step >>= 1) value = min(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// What `search_index` reads. `links` and `list` are by position within the image.
struct Search {
    const Box* boxes;
    const int* groups;
    const Index* index;
    const int *heads, *links, *list;
    int64 bucket_bits;
    double threshold, least_ratio, half_core;
    bool best;
};

__device__ int search_list(const Search& s, const Box& box, int group, int lane) {
    int found = NO_SUPPRESSOR;
    for (int first = 0; first <= s.index->filed; first += 32) {
        if (first + lane <= s.index->filed) {
            int other = s.list[first + lane];
            if (s.groups[other] == group && suppresses(s.boxes[other], box, s.threshold)) found = min(found, other);
        }
        if (!s.best && __ballot_sync(ALL_LANES, found != NO_SUPPRESSOR)) break;
    }
    return lowest_in_warp(found);
}

// Follows `Reach` in contract.py: kept boxes are filed by their centres, and the lanes share out the cells.
__device__ int search_index(const Search& s, const Box& box, int group, int lane) {
    // Near underflow the computed IoU can far exceed the true one.
    if (s.least_ratio > 0 && widen(area_of(box)) < TINY_AREA) return search_list(s, box, group, lane);
    const double low[2] = {widen(box.x1), widen(box.y1)}, high[2] = {widen(box.x2), widen(box.y2)};
    const double size[2] = {high[0] - low[0], high[1] - low[1]};
    double largest[2];
    int first_rung[2], last_rung[2];
    for (int axis = 0; axis < 2; axis++) {
        largest[axis] = s.least_ratio > 0 ? size[axis] / s.least_ratio : longest_on(TOP_RUNG);
        first_rung[axis] = max(rung_of(size[axis] * s.least_ratio), TOP_RUNG - s.index->lowest_inverted[axis]);
        last_rung[axis] = min(rung_of(largest[axis]), s.index->highest[axis]);
    }
    int found = NO_SUPPRESSOR;
    // Coarse levels come first: they take few probes, and a hit there spares the many of a fine level.
    for (int rung_x = last_rung[0]; rung_x >= first_rung[0]; rung_x--) {
        for (int rung_y = last_rung[1]; rung_y >= first_rung[1]; rung_y--) {
            if (s.index->used[(rung_x & 63) * 64 + (rung_y & 63)] < 0) continue;
            if (longest_on(rung_x) * longest_on(rung_y) < size[0] * size[1] * s.least_ratio) continue;
            int64 first[2], cells[2];
            for (int axis = 0; axis < 2; axis++) {
                int rung = axis ? rung_y : rung_x;
                double other = longest_on(rung) < largest[axis] ? longest_on(rung) : largest[axis];
                double inset = size[axis] * 0.5 - (size[axis] + other) * s.half_core;
                first[axis] = cell_of(low[axis] + inset, rung, s.half_core);
                cells[axis] = cell_of(high[axis] - inset, rung, s.half_core) - first[axis] + 1;
            }
            if ((double)cells[0] * (double)cells[1] > s.index->filed + 64) return search_list(s, box, group, lane);
            const int columns = (int)cells[0], probes = columns * (int)cells[1];
            for (int round = 0; round < probes; round += 32) {
                int probe = round + lane, other = -1;
                if (probe < probes) {
                    int64 x = first[0] + probe % columns, y = first[1] + probe / columns;
                    other = s.heads[bucket_of(group, rung_x, rung_y, x, y, s.bucket_bits)];
                }
                while (other >= 0 && (s.best || found == NO_SUPPRESSOR)) {
                    const int next = s.links[other], other_group = s.groups[other];
                    if (suppresses(s.boxes[other], box, s.threshold) && other_group == group) found = min(found, other);
                    other = next;
                }
                if (!s.best && __ballot_sync(ALL_LANES, found != NO_SUPPRESSOR)) return lowest_in_warp(found);
            }
        }
    }
    return lowest_in_warp(found);
}

__device__ inline int wait_for(const int* verdict) {
    int value;
    while ((value = *(const volatile int*)verdict) == UNDECIDED) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
        __nanosleep(32);
#endif
    }
    return value;
}

// The best kept box from `first` up to `position` that suppresses the box there.
__device__ int search_window(const Box* __restrict__ boxes, const int* __restrict__ groups, const int* verdicts,
                             int first, int position, double threshold, int lane) {
    const Box box = boxes[position];
    const int group = groups[position];
    for (; first < position; first += 32 * LOADS) {
        unsigned overlaps = 0;
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
            const int other = min(first + 32 * load + lane, position);
            const bool rival = (groups[other] == group) & (other < position);
            const Box rival_box = boxes[rival ? other : position];
            overlaps |= (unsigned)(rival && suppresses(rival_box, box, threshold)) << load;
        }
        if (!__ballot_sync(ALL_LANES, overlaps)) continue;
        for (int load = 0; load < LOADS; load++) {
            const int other = first + 32 * load + lane;
            const unsigned kept = __ballot_sync(ALL_LANES, (overlaps >> load & 1) && wait_for(verdicts + other) == KEPT);
            if (kept) return first + 32 * load + __ffs(kept) - 1;
        }
    }
    return NO_SUPPRESSOR;
}

// Blocks take their boxes in the order in which they start, so a warp only waits for warps already running.
__device__ inline int64 next_position(int* ticket, int64 start) {
    __shared__ int turn;
    if (threadIdx.x == 0) turn = atomicAdd(ticket, 1) + 1;
    __syncthreads();
    return start + (int64)turn * (blockDim.x / 32) + threadIdx.x / 32;
}

// Decides the whole images from `start` to `stop`. Null `offsets` stands for one image.
extern "C" __global__ void decide_images(const Box* __restrict__ boxes, const int* __restrict__ groups, int* verdicts,
                                         int* ticket, const int64* offsets, int64 images, int64 start, int64 stop,
                                         double threshold) {
    const int64 position = next_position(ticket, start);
    const int lane = threadIdx.x % 32;
    if (position >= stop) return;
    int verdict = groups[position] < 0 ? SKIPPED : KEPT;
    if (verdict == KEPT && has_area(boxes[position])) {
        int64 image = 0;
        for (int64 after = images; after - image > 1;) {
            const int64 middle = (image + after) / 2;
            if (offsets[middle] <= position) image = middle;
            else after = middle;
        }
        const int found = search_window(boxes, groups, verdicts, offsets ? offsets[image] : start, position, threshold, lane);
        if (found != NO_SUPPRESSOR) verdict = found;
    }
    if (lane == 0) *(volatile int*)(verdicts + position) = verdict;
}

// Decides one window of a long image that begins at `origin`. `group_counts` may be null.
extern "C" __global__ void decide_window(const Box* __restrict__ boxes, const int* __restrict__ groups, int* verdicts,
                                         int* ticket, const int* index, const int* heads, const int* links,
                                         const int* list, const int* group_counts, int64 bucket_bits, int64 origin,
                                         int64 start, int64 stop, int64 group_limit, int64 image_limit, int64 best,
                                         double threshold, double least_ratio, double half_core) {
    const int64 position = next_position(ticket, start);
    const int lane = threadIdx.x % 32;
    if (position >= stop) return;
    const Search search = {boxes + origin, groups + origin, (const Index*)index, heads,     links,    list,
                           bucket_bits,    threshold,       least_ratio,         half_core, best != 0};
    const int group = groups[position];
    const bool skipped = group < 0 || search.index->counted + 1 >= image_limit ||
                         (group_counts && group_counts[group] + 1 >= group_limit);
    int verdict = skipped ? SKIPPED : KEPT;
    if (!skipped && has_area(boxes[position])) {
        int found = search_index(search, boxes[position], group, lane);
        if (found != NO_SUPPRESSOR) found += origin;
        else found = search_window(boxes, groups, verdicts, start, position, threshold, lane);
        if (found != NO_SUPPRESSOR) verdict = found;
    }
    if (lane == 0) *(volatile int*)(verdicts + position) = verdict;
}

// Adds a decided window's kept boxes to the index and to the counts, and resets the ticket.
extern "C" __global__ void file_kept(const Box* boxes, const int* groups, const int* verdicts, int* ticket,
                                     int* index_memory, int* heads, int* links, int* list, int* group_counts,
                                     int64 bucket_bits, int64 origin, int64 start, int64 stop, int64 group_limit,
                                     double half_core) {
    const int64 position = start + (int64)blockIdx.x * blockDim.x + threadIdx.x;
    if (position == start) *ticket = -1;
    if (position >= stop || verdicts[position] != KEPT) return;
    Index* index = (Index*)index_memory;
    const int group = groups[position], own = position - origin;
    if (!group_counts || atomicAdd(group_counts + group, 1) + 1 < group_limit) atomicAdd(&index->counted, 1);
    const Box box = boxes[position];
    if (!has_area(box)) return;
    const double low[2] = {widen(box.x1), widen(box.y1)};
    const double size[2] = {widen(box.x2) - low[0], widen(box.y2) - low[1]};
    int rung[2];
    int64 cell[2];
    for (int axis = 0; axis < 2; axis++) {
        rung[axis] = rung_of(size[axis]);
        cell[axis] = cell_of(low[axis] + size[axis] * 0.5, rung[axis], half_core);
        atomicMax(index->highest + axis, rung[axis]);
        atomicMax(index->lowest_inverted + axis, TOP_RUNG - rung[axis]);
    }
    index->used[(rung[0] & 63) * 64 + (rung[1] & 63)] = 1;
    list[atomicAdd(&index->filed, 1) + 1] = own;
    links[own] = atomicExch(heads + bucket_of(group, rung[0], rung[1], cell[0], cell[1], bucket_bits), own);
}

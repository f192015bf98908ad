// The steps around NMS for arrays that are already on the device: order, check, cut and collect.
// Define WIDE for float64 boxes and WIDE_SCORES for float64 scores.
//
// Floats are handled as their bits, so flush to zero cannot touch them.

typedef long long int64;
#ifdef WIDE
typedef unsigned long long Coordinate;
#else
typedef unsigned Coordinate;
#endif
#ifdef WIDE_SCORES
typedef unsigned long long Score;
#else
typedef unsigned Score;
#endif

#define KEPT (-2)
#define ALL_LANES 0xffffffffu
#define RANKED_BY_WARP 4

// As `Flag` in boxes.py, and then the faults that only this file finds.
#define LEFT_OUT 2
#define NOT_FINITE 3
#define FLIPPED 4
#define NAN_SCORE 5
#define HUGE_LABEL 6

// As `Flipped` in boxes.py.
#define REFUSE 0
#define SORT 1

template <typename Bits> __device__ inline Bits sign_bit() { return (Bits)1 << (8 * sizeof(Bits) - 1); }
template <typename Bits> __device__ inline Bits magnitude(Bits bits) { return bits & ~sign_bit<Bits>(); }
template <typename Bits> __device__ inline Bits infinity() {
    return (Bits)(sizeof(Bits) == 4 ? 0x7f800000ull : 0x7ff0000000000000ull);
}

// Rises as the value falls. Both zeros get one key, and NaN gets the lowest.
template <typename Bits> __device__ inline Bits falling_key(Bits bits) {
    if (magnitude(bits) > infinity<Bits>()) return 0;
    return bits > sign_bit<Bits>() ? bits : magnitude((Bits)~bits);
}

extern "C" __global__ void score_keys(const Score* scores, int64 count, Score* keys) {
    const int64 row = (int64)blockIdx.x * blockDim.x + threadIdx.x;
    if (row < count) keys[row] = falling_key(scores[row]);
}

// A stable argsort in one launch, for few rows: a row's place is the number of rows that come before it.
extern "C" __global__ void order_by_counting(const Score* __restrict__ scores, int64 count, int64* order) {
    const int lane = threadIdx.x % 32, rows = count;
    const int first = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * RANKED_BY_WARP;
    if (first >= rows) return;
    Score keys[RANKED_BY_WARP];
    int places[RANKED_BY_WARP];
    for (int i = 0; i < RANKED_BY_WARP; i++) keys[i] = falling_key(scores[min(first + i, rows - 1)]), places[i] = 0;
#pragma unroll 4
    for (int other = lane; other < rows; other += 32) {
        const Score key = falling_key(scores[other]);
        for (int i = 0; i < RANKED_BY_WARP; i++) places[i] += key < keys[i] + (other < first + i);
    }
    for (int i = 0; i < RANKED_BY_WARP; i++) {
        for (int step = 16; step; step >>= 1) places[i] += __shfl_xor_sync(ALL_LANES, places[i], step);
        if (lane == 0 && first + i < rows) order[places[i]] = first + i;
    }
}

// Puts boxes in order and checks them. `floors` holds each label's lowest score, its last entry standing for
// all higher labels, and NaN for a label left out. `labels` and `ordered_labels` may be null.
extern "C" __global__ void gather(const Coordinate* boxes, const Score* scores, const int64* labels, const int64* order,
                                  const Score* floors, int64 floor_count, int64 count, int64 flipped, int64 agnostic,
                                  Coordinate* ordered, int* groups, int* flags, int* ordered_labels) {
    const int64 position = (int64)blockIdx.x * blockDim.x + threadIdx.x;
    if (position >= count) return;
    const int64 row = order[position], label = labels ? labels[row] : 0;
    Coordinate box[4];
    bool finite = true, backwards = false;
    for (int side = 0; side < 4; side++) {
        box[side] = boxes[4 * row + side];
        finite &= magnitude(box[side]) < infinity<Coordinate>();
    }
    for (int axis = 0; axis < 2; axis++) {
        const Coordinate near = box[axis], far = box[axis + 2];
        if (falling_key(far) <= falling_key(near)) continue;
        backwards = true;
        if (flipped == SORT) box[axis] = far, box[axis + 2] = near;
    }
    const Score key = falling_key(scores[row]);
    int flag = 0;
    if (label < 0) flag = LEFT_OUT;
    else if (label > 0x7fffffff) flag = HUGE_LABEL;
    else if (key == 0) flag = NAN_SCORE;
    else if (key > falling_key(floors[label < floor_count ? label : floor_count - 1])) flag = LEFT_OUT;
    else if (!finite) flag = NOT_FINITE;
    else if (backwards && flipped == REFUSE) flag = FLIPPED;
    for (int side = 0; side < 4; side++) ordered[4 * position + side] = box[side];
    groups[position] = flag ? -1 : agnostic ? 0 : label;
    flags[position] = flag;
    if (ordered_labels) ordered_labels[position] = label;
}

// Keys for `cut_runs`: the label (or 0) of each candidate still in play, and -1 for the rest.
// With `verdicts`, only kept candidates are in play.
extern "C" __global__ void run_keys(const int* flags, const int* verdicts, const int* labels, int64 count, int* keys) {
    const int64 position = (int64)blockIdx.x * blockDim.x + threadIdx.x;
    if (position >= count) return;
    const int flag = flags[position];
    const bool in_play = verdicts ? verdicts[position] == KEPT : flag != LEFT_OUT && flag < NAN_SCORE;
    keys[position] = !in_play ? -1 : labels ? labels[position] : 0;
}

// Leaves out all but the first `limit` candidates of each key. `by_key` is the stable argsort of `keys`.
extern "C" __global__ void cut_runs(const int* keys, const int64* by_key, int64 count, int64 limit, int* groups,
                                    int* flags) {
    const int64 place = (int64)blockIdx.x * blockDim.x + threadIdx.x;
    if (place >= count || place < limit) return;
    const int64 position = by_key[place];
    if (keys[position] >= 0 && keys[by_key[place - limit]] == keys[position]) groups[position] = -1, flags[position] = LEFT_OUT;
}

// One block lists the first `limit` kept rows. `summary` gets their count, and the position of the first fault
// that the rule would meet, or `count`.
extern "C" __global__ void collect(const int* __restrict__ verdicts, const int* __restrict__ flags,
                                   const int64* __restrict__ order, int64 count, int64 limit, int64 drop_invalid,
                                   int64* kept_rows, int* summary) {
    __shared__ int warp_counts[32], fault;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    // Each warp takes one stretch: first to count its kept rows, and then to write them.
    const int64 stretch = (count + blockDim.x - 1) / blockDim.x * 32, start = warp * stretch;
    int kept = 0;
#pragma unroll 8
    for (int64 step = lane; step < stretch; step += 32) {
        const int64 position = start + step < count ? start + step : 0;
        kept += (start + step < count) & (verdicts[position] == KEPT) & (flags[position] == 0);
    }
    for (int step = 16; step; step >>= 1) kept += __shfl_xor_sync(ALL_LANES, kept, step);
    if (lane == 0) warp_counts[warp] = kept;
    if (threadIdx.x == 0) fault = count;
    __syncthreads();
    int before = 0, total = 0;
    for (int other = 0; other < warps; other++) total += warp_counts[other], before += other < warp ? warp_counts[other] : 0;
#pragma unroll 4
    for (int64 step = lane; step < stretch; step += 32) {
        const int64 position = start + step < count ? start + step : 0;
        const int flag = start + step < count ? flags[position] : LEFT_OUT;
        const int64 row = order[position];
        const unsigned keeps = __ballot_sync(ALL_LANES, (verdicts[position] == KEPT) & (flag == 0));
        const int place = before + __popc(keeps & ((1u << lane) - 1));
        if ((keeps >> lane & 1) && place < limit) kept_rows[place] = row;
        const bool dropped = drop_invalid && (flag == NOT_FINITE || flag == NAN_SCORE);
        if (flag > LEFT_OUT && !dropped && (place < limit || flag >= NAN_SCORE)) atomicMin(&fault, (int)position);
        before += __popc(keeps);
    }
    __syncthreads();
    if (threadIdx.x == 0) summary[0] = total < limit ? total : limit, summary[1] = fault;
}

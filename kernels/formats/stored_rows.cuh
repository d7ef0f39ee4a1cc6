// Eight rows of one slice in a type of gguf_types.cuh: the file's bits, reordered so that a lane
// loads its own with few instructions, and turns them into signed bytes with few more.
//   rows  a plane of 4 bits a code (8 for Q8_0); a plane of the bits that remain;
//         [8 rows] up to 16 bytes of Scales; [8 rows] their tails
// As in Q8_0, quad g holds row g, and its lane t holds columns 8t to 8t + 7 of every 32. Those are
// two fours: the ints that mma.sync and dp4a take.
#pragma once
#include "bytes.cuh"
#include "gguf_types.cuh"

// Half of a word that two lanes or two rows share. Choosing among values needs no branch.
__device__ __forceinline__ int2 half_of(int4 word, bool second) {
  const int first_int = second ? word.z : word.x;
  const int second_int = second ? word.w : word.y;
  return {first_int, second_int};
}

// Some bits of every code: those that belong at bit kShift of the code's byte. A lane's 16 fours
// lie in 2 * kBits ints, one above the other, so a shift and a mask put a four in its place.
template <int kBits, int kShift>
class Plane {
 public:
  static constexpr int kWords = 16 * kBits;

  template <class Load>
  __device__ __forceinline__ void fetch(const int4* unit, int first_word, int lane, Load load) {
    const int4* own = unit + offset(lane, 0) / 4;
#pragma unroll
    for (int i = 0; i < (kLaneInts + 3) / 4; ++i) words_[i] = load(own, first_word + i * 32);
  }

  __device__ __forceinline__ unsigned own_int(int lane, int index) const {
    if (kLaneInts < 4) {
      const int2 own = half_of(words_[0], lane % 2);
      return index == 0 ? own.x : own.y;
    }
    return element(words_[index / 4], index % 4);
  }

  __device__ __forceinline__ unsigned bits_of(int lane, int four) const {
    if (kBits == 0) return 0;
    const unsigned bits = own_int(lane, four * kBits / 8);
    const int shift = four * kBits % 8;
    return (shift > kShift ? bits >> (shift - kShift) : bits << (kShift - shift)) & kMask;
  }

  // The plane starts as zeros, and several lanes may add to one int.
  static __device__ __forceinline__ void store(int4* plane, int lane, int four, unsigned bytes) {
    if (kBits == 0) return;
    atomicOr(reinterpret_cast<unsigned*>(plane) + offset(lane, four * kBits / 8),
             ((bytes & kMask) >> kShift) << (four * kBits % 8));
  }

 private:
  static constexpr int kLaneInts = 2 * kBits;
  static constexpr unsigned kMask = (((1u << kBits) - 1) << kShift) * 0x01010101u;

  // In ints. Words go [word][32 lanes], and in a plane of one bit two lanes share a word.
  static __device__ __forceinline__ int offset(int lane, int index) {
    return kLaneInts < 4 ? lane * kLaneInts + index : (index / 4 * 32 + lane) * 4 + index % 4;
  }

  int4 words_[kLaneInts < 4 ? 1 : kLaneInts / 4];
};

// The bytes of `table` that the low four nibbles choose. One instruction chooses among 8 bytes, so
// both halves of the table are tried, and each nibble's top bit then picks one of the two.
__device__ __forceinline__ int look_up(const uint4& table, unsigned low_bits, unsigned picks) {
  return __byte_perm(__byte_perm(table.x, table.y, low_bits),
                     __byte_perm(table.z, table.w, low_bits), picks);
}

// One lane's share of the rows.
template <class Type>
class StoredRows {
  // A signed level goes to the top of its byte, which extends its sign for nothing. That multiplies
  // it by a power of two, by which the scale is divided.
  static constexpr int kLevelShift = Type::kLevels == kSigned ? 8 - Type::kBits : 0;
  static constexpr int kMainBits = Type::kBits / 4 * 4;
  static constexpr int kRestBits = Type::kBits % 4;
  using Main = Plane<kMainBits, Type::kLevels == kSigned ? 8 - kMainBits : 0>;
  using Rest = Plane<kRestBits, Type::kLevels == kSigned ? kLevelShift : kMainBits>;

  static constexpr int kBlocks = kSliceColumns / Type::kBlockColumns;
  static constexpr int kBlockBytes = Type::kBlockColumns * Type::kBits / 8 + Type::kScaleBytes;
  static constexpr int kScaleBytes = kBlocks * Type::kScaleBytes;
  static constexpr int kHeadBytes = kScaleBytes < 16 ? kScaleBytes : 16;
  static constexpr int kTailBytes = kScaleBytes - kHeadBytes;
  static constexpr int kFirstScaleWord = Main::kWords + Rest::kWords;
  static constexpr int kTailWord = kFirstScaleWord + kHeadBytes / 2;
  static_assert(kScaleBytes == 8 || kScaleBytes == 16 || kScaleBytes == 18, "scales fill words");
  static_assert(kMainBits > 0 && kRestBits < 3, "a plane's bits divide a byte");

 public:
  static constexpr int kWords = kTailWord + kTailBytes / 2;
  static constexpr bool kHasMinimums = Type::kLevels == kUnsigned;

  // Only starts loads, so that they may stay in flight.
  template <class Load>
  __device__ __forceinline__ void fetch(const int4* unit, int first_word, int lane, Load load) {
    lane_ = lane;
    main_.fetch(unit, first_word, lane, load);
    rest_.fetch(unit, first_word + Main::kWords, lane, load);
    heads_ = load(unit + row() * kHeadBytes / 16, first_word + kFirstScaleWord);
    if (kTailBytes > 0) tails_ = load(unit, first_word + kTailWord);
  }

  // The lane's eight levels among columns 32 * block to 32 * block + 31.
  __device__ __forceinline__ int2 levels(int block) const {
    if constexpr (Type::kLevels == kLookedUp) {
      const unsigned codes = main_.own_int(lane_, block);
      const unsigned low_bits = codes & 0x77777777u;
      const unsigned picks = ((codes >> 1) & 0x44444444u) | 0x32103210u;  // byte i of either try
      return {look_up(Type::table(), low_bits, picks),
              look_up(Type::table(), low_bits >> 16, picks >> 16)};
    } else {
      return {four_levels(2 * block), four_levels(2 * block + 1)};
    }
  }

  // What multiplies the level of a column of the slice.
  __device__ __forceinline__ float scale(int column) const {
    return Type::scale(scales(), column / Type::kGroupColumns);
  }

  // A block's minimum is the product of these two. The second is an integer below 64.
  __device__ __forceinline__ float minimum_factor() const {
    if constexpr (kHasMinimums) return Type::minimum_factor(scales());
    return 0.f;
  }

  __device__ __forceinline__ float minimum(int block) const {
    if constexpr (kHasMinimums) return Type::minimum(scales(), block);
    return 0.f;
  }

  // The two functions below move one of the rows; lane i holds octet i.
  static __device__ __forceinline__ void keep(int4* rows, int row, const SourceSlice& source) {
    const Byte* blocks = source.blocks<Type::kBlockColumns, kBlockBytes>();
    const int column = lane_index() * 8;
    if (column < source.width()) {
      const Byte* block = blocks + column / Type::kBlockColumns * kBlockBytes;
      for (int four = 0; four < 2; ++four) {
        const unsigned bytes = read_four(block, column % Type::kBlockColumns, four);
        const int lane = row * 4 + quad_lane();
        Main::store(rows, lane, quad_index() * 2 + four, bytes);
        Rest::store(rows + Main::kWords, lane, quad_index() * 2 + four, bytes);
      }
    }
    const int byte = lane_index();  // of the row's Scales
    const int block = byte / Type::kScaleBytes;
    if (block * Type::kBlockColumns < source.width()) {
      const int place = byte < kHeadBytes ? row * kHeadBytes + byte
                                          : 8 * kHeadBytes + row * kTailBytes + byte - kHeadBytes;
      reinterpret_cast<Byte*>(rows + kFirstScaleWord)[place] =
          blocks[block * kBlockBytes + Type::kScaleOffset + byte % Type::kScaleBytes];
    }
  }

  static __device__ __forceinline__ Octet load(const int4* rows, int row) {
    StoredRows own;
    own.fetch(rows, 0, row * 4 + quad_lane(), LoadPlainly());
    Octet octet = from_bytes(own.levels(quad_index()), own.scale(lane_index() * 8));
#pragma unroll
    for (int i = 0; i < 8; ++i) octet.value[i] -= own.minimum_factor() * own.minimum(quad_index());
    return octet;
  }

 private:
  __device__ __forceinline__ int row() const { return lane_ / 4; }

  __device__ __forceinline__ int four_levels(int four) const {
    return main_.bits_of(lane_, four) | rest_.bits_of(lane_, four);
  }

  __device__ __forceinline__ Scales scales() const {
    const int2 first = half_of(heads_, kHeadBytes == 8 && row() % 2);
    const int2 tails = kTailBytes > 0 ? half_of(tails_, row() / 4) : int2{};
    const int tail_byte = row() % 4 * kTailBytes;
    const unsigned tail = __byte_perm(tails.x, tails.y, tail_byte | (tail_byte + 1) << 4);
    return {{first.x, first.y, heads_.z, heads_.w}, tail, 1.f / (1 << kLevelShift)};
  }

  // Half of the octet at `column` of a file's block, a byte for each code. look_up takes nibbles in
  // their order, so for it the two fours are the even and the odd columns.
  static __device__ unsigned read_four(const Byte* block, int column, int four) {
    unsigned bytes = 0;
    for (int i = 0; i < 4; ++i) {
      const int within = Type::kLevels == kLookedUp ? 2 * i + four : 4 * four + i;
      const unsigned code = Type::code(block, column + within);
      bytes |= ((code << kLevelShift) & 0xffu) << (8 * i);
    }
    return bytes;
  }

  Main main_;
  Rest rest_;
  int4 heads_;
  int4 tails_;
  int lane_;
};

// What both dialects share. Half-precision values are held as their bits, and a bool as a u8.

typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef INDEX Index;

FUNCTION Index least(Index a, Index b) { return a < b ? a : b; }

FUNCTION Index most(Index a, Index b) { return a > b ? a : b; }

FUNCTION Index floor_divided(Index dividend, Index divisor) {
  return dividend < 0 ? ~(~dividend / divisor) : dividend / divisor;
}

FUNCTION float from_bfloat16(u16 bits) { return f32_of_bits((u32)bits << 16); }

FUNCTION u16 to_bfloat16(float x) {
  u32 bits = bits_of_f32(x);
  return (u16)((x != x ? bits | 0x400000u : bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}

// An index is out of range. The first report wins, and ends the run when the host next looks.
FUNCTION void report(GLOBAL i64 *fault, i64 lookup, i64 index, i64 size) {
  if (replace_atomically((GLOBAL i32 *)fault, 0, (i32)lookup) == 0) {
    fault[1] = index;
    fault[2] = size;
  }
}

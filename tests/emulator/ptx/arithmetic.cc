// Moves, logic, comparisons, and arithmetic on integers and floats. The approximate instructions
// get the host's result, which is within their error bounds but need not have a GPU's last bits.
#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/emulator/ptx/lanewise.h"

namespace ptx {
namespace {

template <class T>
constexpr uint32_t kBits = 8 * sizeof(T);

// Integers wrap, so these get unsigned types. The `1u *` stops 16 bits from being promoted to int.
// clang-format off
template <class T> T Same(T a) { return a; }
template <class T> T Negate(T a) { return -a; }
template <class T> T Add(T a, T b) { return a + b; }
template <class T> T Subtract(T a, T b) { return a - b; }
template <class T> T Multiply(T a, T b) { return 1u * a * b; }
template <class T> T MultiplyAdd(T a, T b, T c) { return 1u * a * b + c; }
template <class T> T Not(T a) { return ~a; }
template <class T> T And(T a, T b) { return a & b; }
template <class T> T Or(T a, T b) { return a | b; }
template <class T> T Xor(T a, T b) { return a ^ b; }
template <class T> T Select(T a, T b, bool first) { return first ? a : b; }
template <class T> T Least(T a, T b) { return a < b ? a : b; }
template <class T> T Greatest(T a, T b) { return a > b ? a : b; }

template <class T> bool Equal(T a, T b) { return a == b; }
template <class T> bool Unequal(T a, T b) { return a < b || a > b; }
template <class T> bool Less(T a, T b) { return a < b; }
template <class T> bool LessOrEqual(T a, T b) { return a <= b; }
template <class T> bool Greater(T a, T b) { return a > b; }
template <class T> bool GreaterOrEqual(T a, T b) { return a >= b; }
// clang-format on

bool NotPredicate(bool a) { return !a; }
bool EitherIsNan(float a, float b) { return a != a || b != b; }

// An unordered comparison is the negation of its ordered opposite.
template <bool (*kCompare)(float, float)>
bool Negated(float a, float b) {
  return !kCompare(a, b);
}

template <class T, class Wide>
Wide MultiplyWide(T a, T b) {
  return Wide{a} * Wide{b};
}

template <class T, class Wide>
uint64_t MultiplyAddWide(T a, T b, uint64_t c) {
  return MultiplyWide<T, Wide>(a, b) + c;
}

template <class T, class Wide>
T MultiplyHigh(T a, T b) {
  return MultiplyWide<T, Wide>(a, b) >> kBits<T>;
}

// PTX leaves the result of a division by zero open.
template <class T>
T Quotient(T a, T b) {
  if (b == 0) return T(-1);
  return std::is_signed_v<T> && b == T(-1) ? T(-uint64_t(a)) : T(a / b);
}

template <class T>
T Remainder(T a, T b) {
  return uint64_t(a) - uint64_t(Quotient(a, b)) * uint64_t(b);
}

// A shift by the width or more shifts everything out.
template <class T>
T ShiftLeft(T a, uint32_t count) {
  return count < kBits<T> ? a << count : 0;
}

template <class T>
T ShiftRight(T a, uint32_t count) {
  if (std::is_signed_v<T>) return a >> std::min(count, kBits<T> - 1);
  return count < kBits<T> ? a >> count : 0;
}

uint32_t FunnelLeft(uint32_t low, uint32_t high, uint32_t count) {
  return (uint64_t{high} << 32 | low) << count % 32 >> 32;
}

template <class T>
T LowOnes(uint32_t count) {
  return ShiftLeft<T>(1, count) - 1;
}

template <class T>
uint32_t ExtractField(T a, uint32_t position, uint32_t length) {
  const uint32_t field = ShiftRight(a, position % 256), mask = LowOnes<uint32_t>(length % 256);
  const bool is_negative = std::is_signed_v<T> && (field & (mask ^ mask >> 1));
  return is_negative ? field | ~mask : field & mask;
}

template <class T>
T InsertField(T field, T into, uint32_t position, uint32_t length) {
  const T mask = ShiftLeft(LowOnes<T>(length % 256), position % 256);
  return (into & ~mask) | (ShiftLeft(field, position % 256) & mask);
}

// Each nibble of the selector picks one of eight bytes, or with its top bit that byte's sign.
uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibble = selector >> 4 * i;
    const uint32_t byte = (nibble & 4 ? high : low) >> 8 * (nibble & 3) & 0xFF;
    result |= (nibble & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

uint32_t CountOnes(uint32_t a) { return __builtin_popcount(a); }
uint32_t ShiftToTop(uint32_t a) { return a ? __builtin_clz(a) : 0xFFFFFFFF; }

uint32_t ReverseBits(uint32_t a) {
  uint32_t result = 0;
  for (int bit = 0; bit < 32; ++bit) result |= (a >> bit & 1) << (31 - bit);
  return result;
}

template <class Half, class Whole>
Whole Join(Half low, Half high) {
  return Whole{high} << kBits<Half> | low;
}

template <class Half, class Whole>
void Split(Warp& warp, const Instruction& instruction) {
  const auto whole = [&](int lane) { return warp.Read<Whole>(instruction.operands[2], lane); };
  warp.Write(instruction.operands[0], [&](int lane) { return Half(whole(lane)); });
  warp.Write(instruction.operands[1], [&](int lane) { return Half(whole(lane) >> kBits<Half>); });
}

// Addresses make this the commonest instruction, so it is done on the halves as they are stored.
void AddWide(Warp& warp, const Instruction& instruction) {
  const Operand* operands = instruction.operands.data();
  const Row *a = &warp.rows[operands[1].row], *b = &warp.rows[operands[2].row];
  const auto low = [&](int lane) { return a[0][lane] + b[0][lane]; };
  const auto high = [&](int lane) { return a[1][lane] + b[1][lane] + (low(lane) < a[0][lane]); };
  warp.Write({operands[0].row + 1}, high);
  warp.Write({operands[0].row}, low);
}

float Flushed(float a) {
  return std::fabs(a) < std::numeric_limits<float>::min() ? std::copysign(0.0f, a) : a;
}

template <float (*kFunction)(float)>
float WithoutDenormals(float a) {
  return Flushed(kFunction(Flushed(a)));
}

float Magnitude(float a) { return std::fabs(a); }
float CopySign(float sign, float magnitude) { return std::copysign(magnitude, sign); }
float FusedMultiplyAdd(float a, float b, float c) { return std::fma(a, b, c); }
float Divide(float a, float b) { return a / b; }
float Reciprocal(float a) { return 1 / a; }
float ReciprocalRoot(float a) { return 1 / std::sqrt(double{a}); }
float PowerOfTwo(float a) { return std::exp2(a); }

// It multiplies by the reciprocal, which is zero for a divisor above 2^126.
float DivideApproximately(float a, float b) { return a * Flushed(1 / b); }

// Each ignores a NaN, and takes -0 to be less than +0.
float LeastFloat(float a, float b) {
  if (a == b) return BitCast<float>(BitCast<uint32_t>(a) | BitCast<uint32_t>(b));
  return a < b || b != b ? a : b;
}

float GreatestFloat(float a, float b) { return -LeastFloat(-a, -b); }

template <class T>
void DefineComparisons(InstructionSet& set, const std::string& type) {
  DefineLanewise<Equal<T>>(set, "setp.eq." + type);
  DefineLanewise<Unequal<T>>(set, "setp.ne." + type);
  DefineLanewise<Less<T>>(set, "setp.lt." + type);
  DefineLanewise<LessOrEqual<T>>(set, "setp.le." + type);
  DefineLanewise<Greater<T>>(set, "setp.gt." + type);
  DefineLanewise<GreaterOrEqual<T>>(set, "setp.ge." + type);
}

// The instructions for which the sign of an integer matters.
template <class T>
void DefineOrdered(InstructionSet& set, const std::string& type) {
  DefineComparisons<T>(set, type);
  DefineLanewise<Least<T>>(set, "min." + type);
  DefineLanewise<Greatest<T>>(set, "max." + type);
  DefineLanewise<Quotient<T>>(set, "div." + type);
  DefineLanewise<Remainder<T>>(set, "rem." + type);
  DefineLanewise<ShiftRight<T>>(set, "shr." + type);
}

template <class T>
void DefineIntegers(InstructionSet& set) {
  const std::string bits = std::to_string(kBits<T>);
  DefineOrdered<T>(set, "{u,b}" + bits);
  DefineOrdered<std::make_signed_t<T>>(set, "s" + bits);
  DefineLanewise<Same<T>>(set, "mov.{b,s,u}" + bits);
  DefineLanewise<Select<T>>(set, "selp.{b,s,u}" + bits);
  DefineLanewise<Negate<T>>(set, "neg.s" + bits);
  DefineLanewise<Subtract<T>>(set, "sub.{s,u}" + bits);
  DefineLanewise<Multiply<T>>(set, "mul.lo.{s,u}" + bits);
  DefineLanewise<MultiplyAdd<T>>(set, "mad.lo.{s,u}" + bits);
  DefineLanewise<Not<T>>(set, "not.b" + bits);
  DefineLanewise<And<T>>(set, "and.b" + bits);
  DefineLanewise<Or<T>>(set, "or.b" + bits);
  DefineLanewise<Xor<T>>(set, "xor.b" + bits);
  DefineLanewise<ShiftLeft<T>>(set, "shl.b" + bits);
}

void DefineWideProducts(InstructionSet& set) {
  DefineLanewise<MultiplyWide<int16_t, int32_t>>(set, "mul.wide.s16");
  DefineLanewise<MultiplyWide<uint16_t, uint32_t>>(set, "mul.wide.u16");
  DefineLanewise<MultiplyWide<int32_t, int64_t>>(set, "mul.wide.s32");
  DefineLanewise<MultiplyWide<uint32_t, uint64_t>>(set, "mul.wide.u32");
  DefineLanewise<MultiplyAddWide<int32_t, int64_t>>(set, "mad.wide.s32");
  DefineLanewise<MultiplyAddWide<uint32_t, uint64_t>>(set, "mad.wide.u32");
  DefineLanewise<MultiplyHigh<int32_t, int64_t>>(set, "mul.hi.s32");
  DefineLanewise<MultiplyHigh<uint32_t, uint64_t>>(set, "mul.hi.u32");
}

void DefineBitFields(InstructionSet& set) {
  DefineLanewise<FunnelLeft>(set, "shf.l.wrap.b32");
  DefineLanewise<ExtractField<int32_t>>(set, "bfe.s32");
  DefineLanewise<ExtractField<uint32_t>>(set, "bfe.u32");
  DefineLanewise<InsertField<uint32_t>>(set, "bfi.b32");
  DefineLanewise<InsertField<uint64_t>>(set, "bfi.b64");
  DefineLanewise<Permute>(set, "prmt.b32");
  DefineLanewise<CountOnes>(set, "popc.b32");
  DefineLanewise<ShiftToTop>(set, "bfind.shiftamt.u32");
  DefineLanewise<ReverseBits>(set, "brev.b32");
  DefineLanewise<Join<uint16_t, uint32_t>>(set, "mov.b32");
  DefineLanewise<Join<uint32_t, uint64_t>>(set, "mov.b64");
  set.Define("mov.b32.split", 3, {Split<uint16_t, uint32_t>});
  set.Define("mov.b64.split", 3, {Split<uint32_t, uint64_t>});
}

void DefinePredicates(InstructionSet& set) {
  DefineLanewise<Same<bool>>(set, "mov.pred");
  DefineLanewise<NotPredicate>(set, "not.pred");
  DefineLanewise<And<bool>>(set, "and.pred");
  DefineLanewise<Or<bool>>(set, "or.pred");
  DefineLanewise<Xor<bool>>(set, "xor.pred");
}

void DefineFloats(InstructionSet& set) {
  DefineLanewise<Same<uint32_t>>(set, "mov.f32");
  DefineLanewise<Select<uint32_t>>(set, "selp.f32");
  DefineLanewise<Negate<float>>(set, "neg.f32");
  DefineLanewise<Magnitude>(set, "abs.f32");
  DefineLanewise<CopySign>(set, "copysign.f32");
  DefineLanewise<LeastFloat>(set, "min.f32");
  DefineLanewise<GreatestFloat>(set, "max.f32");
  DefineLanewise<Add<float>>(set, "add{,.rn}.f32");
  DefineLanewise<Subtract<float>>(set, "sub{,.rn}.f32");
  DefineLanewise<Multiply<float>>(set, "mul{,.rn}.f32");
  DefineLanewise<FusedMultiplyAdd>(set, "fma.rn.f32");
  DefineLanewise<Divide>(set, "div.{rn,full}.f32");
  DefineLanewise<DivideApproximately>(set, "div.approx.f32");
  DefineLanewise<Reciprocal>(set, "rcp.rn.f32");
  DefineLanewise<WithoutDenormals<Reciprocal>>(set, "rcp.approx.ftz.f32");
  DefineLanewise<ReciprocalRoot>(set, "rsqrt.approx.f32");
  DefineLanewise<PowerOfTwo>(set, "ex2.approx.f32");
  DefineLanewise<WithoutDenormals<PowerOfTwo>>(set, "ex2.approx.ftz.f32");

  DefineComparisons<float>(set, "f32");
  DefineLanewise<Negated<Unequal<float>>>(set, "setp.equ.f32");
  DefineLanewise<Negated<Equal<float>>>(set, "setp.neu.f32");
  DefineLanewise<Negated<GreaterOrEqual<float>>>(set, "setp.ltu.f32");
  DefineLanewise<Negated<Greater<float>>>(set, "setp.leu.f32");
  DefineLanewise<Negated<LessOrEqual<float>>>(set, "setp.gtu.f32");
  DefineLanewise<Negated<Less<float>>>(set, "setp.geu.f32");
  DefineLanewise<EitherIsNan>(set, "setp.nan.f32");
  DefineLanewise<Negated<EitherIsNan>>(set, "setp.num.f32");
}

}  // namespace

void DefineArithmetic(InstructionSet& set) {
  DefineIntegers<uint16_t>(set);
  DefineIntegers<uint32_t>(set);
  DefineIntegers<uint64_t>(set);
  DefineLanewise<Add<uint16_t>>(set, "add.{s,u}16");
  DefineLanewise<Add<uint32_t>>(set, "add.{s,u}32");
  set.Define("add.{s,u}64", 3, {AddWide});
  DefineWideProducts(set);
  DefineBitFields(set);
  DefinePredicates(set);
  DefineFloats(set);
}

}  // namespace ptx

// Doppio's own elementary functions and random numbers, against the C library and published values.
#include "ops/maths.h"

#include <gmock/gmock.h>

#include "core/random.h"
#include "ops/functors.h"

namespace doppio {
namespace {

struct FunctionCase {
  const char* name;
  float (*ours)(float);
  double (*exact)(double);
  float low, high;
  double tolerance;  // Relative.
};

const FunctionCase kFunctions[] = {
    {"Exp", [](float x) { return Exp(x); }, [](double x) { return std::exp(x); }, -85, 88.7F, 3e-7},
    {"Log", [](float x) { return Log(x); }, [](double x) { return std::log(x); }, 1e-44F, 3e38F,
     4e-7},
    {"ExpMinusOne", [](float x) { return ExpMinusOne(x); }, [](double x) { return std::expm1(x); },
     -80, 80, 1e-6},
    {"TanH", [](float x) { return fn::TanH{}.Value(x); }, [](double x) { return std::tanh(x); },
     -1e30F, 1e30F, 1e-6},
    {"Logistic", [](float x) { return Logistic(x); },
     [](double x) { return 1 / (1 + std::exp(-x)); }, -80, 1e30F, 4e-7},
    {"Softplus", [](float x) { return Softplus(x); },
     [](double x) { return std::log1p(std::exp(x)); }, -80, 500, 1e-6},
};

TEST(Maths, IsWithinAFewUnitsInTheLastPlace) {
  for (const FunctionCase& test : kFunctions) {
    double worst = 0;
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 9973) {
      const auto x = BitCast<float>(static_cast<uint32_t>(bits));
      if (!(x >= test.low && x <= test.high) || std::abs(test.exact(x)) < 1e-37) continue;
      const double error = std::abs(test.ours(x) / test.exact(x) - 1);
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
    EXPECT_LT(worst, test.tolerance) << test.name;
  }
}

TEST(Maths, KeepsSpecialValues) {
  EXPECT_EQ(Exp(-INFINITY), 0);
  EXPECT_EQ(Exp(89), INFINITY);
  EXPECT_EQ(Log(0), -INFINITY);
  EXPECT_EQ(Log(INFINITY), INFINITY);
  EXPECT_TRUE(std::isnan(Log(-1)));
  for (const FunctionCase& test : kFunctions) EXPECT_TRUE(std::isnan(test.ours(NAN))) << test.name;
  EXPECT_TRUE(std::isnan(fn::Relu{0}.Value(NAN)));
}

// The known answers that come with Random123, the authors' library.
TEST(Philox, GivesThePublishedWords) {
  using testing::ElementsAre;
  EXPECT_THAT(Philox(0, 0, 0, 0, 0).word,
              ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(Philox(0x299f31d0a4093822, 0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344).word,
              ElementsAre(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1));
}

}  // namespace
}  // namespace doppio

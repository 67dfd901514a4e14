// Which ops FuseChains puts together. That chains keep the results is for the GPU's tests to show.
#include "plan/chains.h"

#include <gmock/gmock.h>

#include "core/storage.h"
#include "ops/build.h"
#include "ops/elementwise.h"
#include "plan/passes.h"

namespace doppio {
namespace {

using testing::ElementsAre;

class ChainsTest : public testing::Test {
 protected:
  Value Input(const Shape& shape = {2, 8, 4, 4}) {
    return graph_.Bind(std::make_shared<Storage>(), shape);
  }
  void Output(Value value) { Export(graph_, value, std::make_shared<Storage>()); }

  // Exports y, and the gradients of `wanted` from a dy that comes from outside.
  void Differentiate(Value y, const std::vector<Value>& wanted) {
    Output(y);
    const auto finish = [&](const Gradients& gradients) {
      for (Value value : wanted) Output(gradients.Of(value));
    };
    AddBackward(graph_, {{{y, [&] { return Input(); }}}, wanted, finish}, Engine({}, {}));
    Prune(graph_);
  }

  // Each op but the exports: its kind, or for a chain its numbers of loads, stores and sums.
  std::vector<std::string> Fused(size_t most_steps = 100) {
    FuseChains(graph_, [&](const MapChain& chain) { return chain.steps.size() <= most_steps; });
    std::vector<std::string> ops;
    for (const Op* op : graph_.ops()) {
      using Step = MapChain::Step;
      const auto* chain = op->As<MapChain>();
      const auto count = [&](Step::Kind kind) {
        return std::to_string(std::ranges::count(chain->steps, kind, &Step::kind));
      };
      if (chain != nullptr) {
        ops.push_back(count(Step::kLoad) + " " + count(Step::kStore) + " " + count(Step::kSum));
      } else if (op->As<Copy>() == nullptr) {
        ops.emplace_back(op->kind());
      }
    }
    return ops;
  }

  Graph graph_;
};

TEST_F(ChainsTest, MakesBothGradientsOfPReluInOnePass) {
  Value x = Input(), slopes = Input({1, 8, 1, 1});
  Differentiate(Apply(graph_, fn::PRelu{}, {x, slopes}), {x, slopes});
  EXPECT_THAT(Fused(), ElementsAre("Map", "2 1 1"));
}

TEST_F(ChainsTest, NeverStoresWhatIsBetweenBatchNormAndSwish) {
  Value x = Input();
  const Normalize normalize{{x, graph_.NewTensor({8}), graph_.NewTensor({8})},
                            graph_.NewTensor(x->shape)};
  graph_.Add(Moments{x, normalize.norm.mean, normalize.norm.variance});
  graph_.Add(normalize);
  Differentiate(Apply(graph_, fn::Swish{1}, {normalize.y}), {x});
  EXPECT_THAT(Fused(), ElementsAre("Moments", "1 1 0", "2 0 2", "2 1 0"));
}

TEST_F(ChainsTest, EndsAChainAtASumThatTheNextOpNeeds) {
  Value x = Apply(graph_, fn::Abs{}, {Input()});
  Value sums = ApplyOver(graph_, fn::Identity{}, {x}, x->shape, {2, 8, 1, 1});
  Output(Apply(graph_, fn::Ratio{}, {x, sums}));
  EXPECT_THAT(Fused(), ElementsAre("1 0 1", "1 1 0"));
}

TEST_F(ChainsTest, StoresAResultThatAnotherKindOfOpReads) {
  Value x = Apply(graph_, fn::Sigmoid{}, {Input()});
  Output(x);
  Output(Apply(graph_, fn::Square{}, {x}));
  EXPECT_THAT(Fused(), ElementsAre("1 2 0"));
}

TEST_F(ChainsTest, MakesNoChainThatTheEngineDeclines) {
  Value x = Input();
  for (int i = 0; i < 5; ++i) x = Apply(graph_, fn::TanH{}, {x});
  Output(x);
  EXPECT_THAT(Fused(5), ElementsAre("1 1 0", "1 1 0"));
}

}  // namespace
}  // namespace doppio

// A convolution says which input channels feed which output channels with either a block layout or
// channel groups. These helpers let the code that takes both ignore the difference.
#ifndef TFBS_CORE_CONNECTIONS_H_
#define TFBS_CORE_CONNECTIONS_H_

#include "core/conv_args.h"
#include "core/group_plan.h"
#include "core/layout_plan.h"

namespace tfbs {

// Calls `visit` with whichever plan there is.
template <class Visit>
auto VisitPlan(const Connections& connections, const Visit& visit) {
  return connections.layout ? visit(*connections.layout) : visit(*connections.groups);
}

inline int32_t Inputs(const Connections& connections) {
  return VisitPlan(connections, [](const auto& plan) { return plan.inputs(); });
}

inline int32_t Outputs(const Connections& connections) {
  return VisitPlan(connections, [](const auto& plan) { return plan.outputs(); });
}

// The shape of the weights of one tap, that is, of one position in the filter.
inline Shape WeightShape(const Connections& connections) {
  return connections.layout ? connections.layout->weight_shape()
                            : Shape{connections.groups->num_weights()};
}

inline int64_t NumWeights(const Connections& connections) {
  const Shape shape = WeightShape(connections);
  return Product(shape, 0, shape.size());
}

// The plan of a "layout" attribute that may hold a BlockLayout or ChannelGroups.
class ConnectionsPlan {
 public:
  Status Configure(EncodedPlan encoded) {
    return GroupPlan::Describes(encoded.bytes) ? GetPlan(encoded, groups_)
                                               : GetPlan(encoded, layout_);
  }

  operator Connections() const { return {layout_.get(), groups_.get()}; }

 private:
  std::shared_ptr<const LayoutPlan> layout_;
  std::shared_ptr<const GroupPlan> groups_;
};

}  // namespace tfbs

#endif  // TFBS_CORE_CONNECTIONS_H_

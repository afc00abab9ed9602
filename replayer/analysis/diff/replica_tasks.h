#pragma once

#include <limits>

#include "replayer/analysis/diff/diff.h"
#include "replayer/ranks/pool.h"

// What DiffRanks asks of each rank. Tensors are known by hashes, so that little has to travel.
namespace steptape {

// Which tensors count as copies.
struct ReplicaChoice {
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  std::vector<uint64_t> own;  // Tensors without a placement that have turned out to be each rank's own. Sorted.
};
STEPTAPE_WIRE(ReplicaChoice, include, exclude, own)

// A step that ranks ran together.
struct SharedStep {
  int64_t number = 0;
  uint64_t launch = 0;  // A hash.
  uint64_t world_size = 0;
  auto operator<=>(const SharedStep&) const = default;
};

// A digest of one step's copies that this rank shares with one set of others.
struct Digest {
  SharedStep step;
  uint64_t set = 0;
  uint64_t value = 0;
  uint64_t tensors = 0;
};
struct Digests {
  std::vector<Digest> all;
  std::vector<SharedStep> steps;
  std::vector<std::string> gaps;  // What could not be read.
  std::string first_own;          // Of the tensors left out of the last step as its own,
  uint64_t own_count = 0;         // and how many there are.
  // Outside these it is no loss to lack a step: the ring has removed it, or it is yet to come.
  int64_t first_due = kInitialStep;
  int64_t last_due = std::numeric_limits<int64_t>::max();
};
STEPTAPE_WIRE(Digests, all, steps, gaps, first_own, own_count, first_due, last_due)

struct DigestSteps {
  static constexpr std::string_view kName = "digest";
  using Reply = Digests;
  ReplicaChoice choice;
  std::string steps;
  bool only_first = false;

  Result<Reply> Run(const RankContext& context) const;
};
STEPTAPE_WIRE(DigestSteps, choice, steps, only_first)

struct Replica {
  uint64_t set = 0;
  uint64_t identity = 0;
  uint64_t value = 0;     // Of its dtype, shape and fingerprint.
  bool presumed = false;  // No placement or pattern says that it is one.
  bool constant = false;  // All its numbers are the same.
};

// In the order of the step. Empty if the rank lacks that.
struct ListReplicas {
  static constexpr std::string_view kName = "replicas";
  using Reply = std::vector<Replica>;
  ReplicaChoice choice;
  SharedStep step;

  Result<Reply> Run(const RankContext& context) const;
};
STEPTAPE_WIRE(ListReplicas, choice, step)

struct Witness {
  uint64_t value = 0;
  Place place;
  Kind kind = Kind::kOutput;
  bool received = false;
  std::string described;
};
STEPTAPE_WIRE(Witness, value, place, kind, received, described)

struct DescribeReplica {
  static constexpr std::string_view kName = "describe";
  using Reply = std::optional<Witness>;
  ListReplicas among;
  Replica wanted;

  Result<Reply> Run(const RankContext& context) const;
};
STEPTAPE_WIRE(DescribeReplica, among, wanted)

}  // namespace steptape

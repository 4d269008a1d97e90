// The pattern for attaching an MPI solver: wrap the parts in place, solve, reply; or fail on every proc together.
//
//   mpiexec -n 2 consumer META [--serve]
#include "shmbridge.h"

#include <climits>
#include <random>
#include <sstream>
#include <string>
#include <utility>

#include "als.hpp"

namespace {

shmb_consumer c;
int proc, procs, node_proc, node_procs;

struct Failure {
  shmb_status status;
  int proc;
};

// If any proc has failed, all throw, with the first one's message in c.error. It waits without using a core.
void together(shmb_status status) {
  int mine[2] = {status ? proc : procs, status}, first[2], done = 0;
  MPI_Request request;
  MPI_Iallreduce(mine, first, 1, MPI_2INT, MPI_MINLOC, MPI_COMM_WORLD, &request);
  for (int tries = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done; tries++)
    if (tries > 1000) usleep(1000);
  if (first[0] == procs) return;
  MPI_Bcast(c.error, sizeof c.error, MPI_CHAR, first[0], MPI_COMM_WORLD);
  throw Failure{shmb_status(first[1]), first[0]};
}

void require(bool condition, const std::string &message) {
  if (!condition) snprintf(c.error, sizeof c.error, "%s", message.c_str());
  together(condition ? SHMB_OK : SHMB_BAD_INPUT);
}

int over_procs(int value, MPI_Op operation) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, operation, MPI_COMM_WORLD);
  return value;
}

double number(const char *name, double otherwise, double lowest) {
  const char *text = shmb_setting(&c.round, name);
  char *end = nullptr;
  double value = text ? strtod(text, &end) : otherwise;
  require((!text || end != text) && value >= lowest && value < 1e18,
          std::string("the request's ") + name + " is out of range");
  return value;
}

// Every setting that would change the model, and that this solver lacks, is refused.
void check_request() {
  std::istringstream lines(c.round.request);
  for (std::string line; std::getline(lines, line);) {
    std::string name = " " + line.substr(0, line.find(':')) + " ";
    bool known = std::string("  rank max_iters tol seed threads ").find(name) != std::string::npos;
    require(known || line == "method: als" || line == "loss: gaussian", "this consumer runs plain ALS, not " + line);
  }
}

// The procs on a node take equal runs of each of its parts.
std::vector<Entries> wrap_parts() {
  std::vector<Entries> wrapped;
  shmb_status status = SHMB_OK;
  for (int n = 0; n < c.part_count && !status; n++) {
    const shmb_part &part = c.parts[n];
    if (n % node_procs == node_proc) status = shmb_check_part(&c, &part);
    Entries entries{(const int64_t *)part.coords,
                    (const double *)part.values,
                    part.mode_stride,
                    part.entry_stride,
                    part.info.base,
                    part.nnz * node_proc / node_procs,
                    part.nnz * (node_proc + 1) / node_procs};
    if (part.info.index_type == SHMB_I32) entries.coords = (const int32_t *)part.coords;
    if (part.info.index_type == SHMB_U32) entries.coords = (const uint32_t *)part.coords;
    if (part.info.value_type == SHMB_F32) entries.values = (const float *)part.values;
    wrapped.push_back(entries);
  }
  together(status);
  return wrapped;
}

// Sets the model's order, shape and rank, and returns its first factors: the producer's guess, or random ones.
std::vector<Matrix> first_factors(int claimer, shmb_model &model) {
  model.order = c.order, model.rank = int64_t(number("rank", c.guess.rank ? double(c.guess.rank) : 16, 1));
  require(!c.guess.rank || c.guess.rank == model.rank, "the guess does not have the rank that was asked for");
  std::copy(c.shape, c.shape + c.order, model.shape);
  MPI_Bcast(&model, sizeof model, MPI_BYTE, claimer, MPI_COMM_WORLD);
  require(!c.writers_here || (c.order == model.order && std::equal(c.shape, c.shape + c.order, model.shape)),
          "the nodes disagree on the tensor's shape");
  double rows = double(model.rank), memory = double(sysconf(_SC_PHYS_PAGES)) * double(sysconf(_SC_PAGESIZE));
  for (int k = 0; k < model.order; k++) rows += double(model.shape[k]);
  require(rows * double(model.rank) < std::min(double(INT_MAX), memory / 32 / node_procs),
          "the model is too large for this consumer, whose procs each hold all of it");

  std::vector<Matrix> factors;
  std::mt19937_64 random(uint64_t(number("seed", 0, 0)));
  for (int k = 0; k < model.order; k++) {
    Matrix &factor = factors.emplace_back(size_t(model.shape[k] * model.rank));
    for (size_t i = 0; i < factor.size(); i++)
      factor[i] = c.guess.rank ? c.guess.factors[k][i] : double(random() >> 11) * 0x1p-53;
    MPI_Bcast(factor.data(), int(factor.size()), MPI_DOUBLE, claimer, MPI_COMM_WORLD);
  }
  return factors;
}

void answer(int claimer, shmb_round round) {
  MPI_Bcast(&round, sizeof round, MPI_BYTE, claimer, MPI_COMM_WORLD);
  together(shmb_join(&c, &round));
  require(over_procs(node_proc ? 0 : c.writers_here, MPI_SUM) == c.writers,
          "each node with parts needs a consumer proc");
  check_request();
  require(std::none_of(c.parts, c.parts + c.part_count, [](auto &part) { return shmb_is_dense(&part.info); }),
          "this consumer takes only sparse tensors");
  double limit = number("max_iters", 100, 1), tolerance = number("tol", 1e-5, 0), fit = 0, gain = 0;

  shmb_model model{};
  std::vector<Entries> entries = wrap_parts();
  std::vector<Matrix> guess = first_factors(claimer, model);
  Als als(entries, std::move(guess), size_t(model.rank));
  require(!als.is_all_zeros(), "the tensor is all zeros, so there is nothing to fit");
  int64_t iterations = 0;
  for (bool converged = false; !converged && double(iterations) < limit; iterations++) {
    double previous = std::exchange(fit, als.iterate()), last_gain = std::exchange(gain, std::abs(fit - previous));
    converged = gain < tolerance && gain <= last_gain;
    together(shmb_check_producer(&c));
  }

  char report[120];
  model.report_size = size_t(snprintf(
      report, sizeof report, "{\"method\": \"als\", \"iterations\": %" PRId64 ", \"fit\": %.17g}", iterations, fit));
  model.report = report, model.weights = als.weights.data();
  for (int k = 0; k < model.order; k++) model.factors[k] = als.factors[size_t(k)].data();
  together(node_proc == 0 && proc != claimer ? shmb_reply(&c, &model) : SHMB_OK);
  together(proc == claimer ? shmb_reply(&c, &model) : SHMB_OK);  // DONE is raised last where it decides
  if (proc == 0) printf("%s\n", report), fflush(stdout);
}

void consume(const char *meta, bool serve) {
  together(shmb_attach(&c, meta, 600));
  MPI_Comm node;  // the procs that see the same segments
  MPI_Comm_split(MPI_COMM_WORLD, c.node, proc, &node);
  MPI_Comm_rank(node, &node_proc);
  MPI_Comm_size(node, &node_procs);
  MPI_Comm_free(&node);
  int claimer = std::min(over_procs(c.decides ? proc : procs, MPI_MIN), procs - 1);
  do {
    shmb_round round{};
    shmb_status status = proc == claimer ? shmb_claim(&c, INFINITY, &round) : SHMB_OK;
    bool finished = status == SHMB_CLOSED && c.round.number;
    together(finished ? SHMB_OK : status);
    if (over_procs(finished, MPI_MAX)) return;
    answer(claimer, round);
  } while (serve);
}

}  // namespace

int main(int argc, char **argv) {
  if (argc != 2 && !(argc == 3 && !strcmp(argv[2], "--serve")))
    return fprintf(stderr, "usage: %s META [--serve]\n", argv[0]), 2;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &proc);
  MPI_Comm_size(MPI_COMM_WORLD, &procs);

  int exit_status = 0;
  try {
    consume(argv[1], argc == 3);
  } catch (const Failure &failure) {  // on every proc
    shmb_fail(&c, failure.proc, failure.status, c.error);
    if (proc == 0) fprintf(stderr, "consumer: %s\n", c.error);
    exit_status = failure.status == SHMB_BAD_INPUT ? 2 : 1;
  } catch (const std::exception &error) {  // perhaps on this proc alone
    shmb_fail(&c, proc, SHMB_FAILURE, error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  shmb_consumer_close(&c);
  MPI_Finalize();
  return exit_status;
}

// A compact CP-ALS over MPI, which stands for an existing solver: it knows nothing of shmbridge.
// Every proc holds whole factors, and some of the nonzeros.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <variant>
#include <vector>

// Nonzeros in someone else's memory. Index k of entry n is coords[k * mode_stride + n * entry_stride] - base.
struct Entries {
  std::variant<const int32_t *, const uint32_t *, const int64_t *> coords;
  std::variant<const float *, const double *> values;
  int64_t mode_stride, entry_stride, base, first, last;
};

using Matrix = std::vector<double>;  // row by row, with `rank` columns

class Als {
 public:
  std::vector<Matrix> factors;
  Matrix weights;

  Als(std::vector<Entries> entries, std::vector<Matrix> guess, size_t rank)
      : factors(std::move(guess)), weights(rank), entries_(std::move(entries)), rank_(rank) {
    each([&](auto, double value) { largest_ = std::max(largest_, std::abs(value)); });
    MPI_Allreduce(MPI_IN_PLACE, &largest_, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    each([&](auto, double value) { norm_squared_ += (value / largest_) * (value / largest_); });
    MPI_Allreduce(MPI_IN_PLACE, &norm_squared_, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    for (Matrix &factor : factors) grams_.push_back(normalise(factor));
  }

  bool is_all_zeros() const { return largest_ == 0; }

  // Returns the fit, the same on every proc.
  double iterate() {
    double inner = 0, model_squared = 0;
    for (size_t mode = 0; mode < factors.size(); mode++) {
      Matrix sums = mttkrp(mode);
      factors[mode] = solve(gram_product(mode), sums);
      inner = 0;
      for (size_t i = 0; i < sums.size(); i++) inner += sums[i] * factors[mode][i];
      grams_[mode] = normalise(factors[mode]);
    }
    Matrix product = gram_product(factors.size());
    for (size_t r = 0; r < rank_; r++)
      for (size_t s = 0; s < rank_; s++) model_squared += weights[r] * weights[s] * product[r * rank_ + s];
    for (double &weight : weights) weight *= largest_;
    double fit = 1 - std::sqrt(std::max(norm_squared_ - 2 * inner + model_squared, 0.0) / norm_squared_);
    MPI_Bcast(&fit, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return fit;
  }

 private:
  // Compiled once for each pair of types, so the arrays are read as they lie.
  template <class Visit>
  void each(Visit visit) const {
    for (const Entries &e : entries_)
      std::visit(
          [&](auto coords, auto values) {
            for (int64_t n = e.first; n < e.last; n++)
              visit([&](size_t k) { return size_t(coords[int64_t(k) * e.mode_stride + n * e.entry_stride] - e.base); },
                    values[n]);
          },
          e.coords, e.values);
  }

  Matrix mttkrp(size_t mode) const {
    Matrix sums(factors[mode].size()), row(rank_);
    each([&](auto index, double value) {
      std::fill(row.begin(), row.end(), value / largest_);
      for (size_t k = 0; k < factors.size(); k++)
        if (k != mode)
          for (size_t r = 0, at = index(k) * rank_; r < rank_; r++) row[r] *= factors[k][at + r];
      for (size_t r = 0, at = index(mode) * rank_; r < rank_; r++) sums[at + r] += row[r];
    });
    MPI_Allreduce(MPI_IN_PLACE, sums.data(), int(sums.size()), MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return sums;
  }

  Matrix gram_product(size_t without) const {
    Matrix product(rank_ * rank_, 1);
    for (size_t k = 0; k < grams_.size(); k++)
      if (k != without)
        std::transform(product.begin(), product.end(), grams_[k].begin(), product.begin(), std::multiplies());
    return product;
  }

  // By Gauss-Jordan elimination. A column that depends on earlier ones gets zeros, which is still a solution.
  Matrix solve(Matrix gram, Matrix rows) const {
    for (size_t p = 0; p < rank_; p++) {
      double pivot = gram[p * rank_ + p], scale = pivot > 1e-12 ? 1 / pivot : 0;
      Matrix multipliers(&gram[p * rank_], &gram[p * rank_] + rank_);
      for (Matrix *matrix : {&gram, &rows})
        for (double *row = matrix->data(); row < matrix->data() + matrix->size(); row += rank_) {
          double solved = row[p] * scale;
          for (size_t r = 0; r < rank_; r++) row[r] -= solved * multipliers[r];
          row[p] = solved;
        }
    }
    return rows;
  }

  // Moves the columns' lengths into `weights`, and returns the Gram matrix.
  Matrix normalise(Matrix &factor) {
    Matrix gram(rank_ * rank_);
    for (size_t at = 0; at < factor.size(); at += rank_)
      for (size_t r = 0; r < rank_; r++)
        for (size_t s = 0; s < rank_; s++) gram[r * rank_ + s] += factor[at + r] * factor[at + s];
    for (size_t r = 0; r < rank_; r++) weights[r] = std::sqrt(gram[r * rank_ + r]);
    auto length = [&](size_t r) { return weights[r] > 0 ? weights[r] : 1; };
    for (size_t i = 0; i < factor.size(); i++) factor[i] /= length(i % rank_);
    for (size_t i = 0; i < gram.size(); i++) gram[i] /= length(i / rank_) * length(i % rank_);
    return gram;
  }

  std::vector<Entries> entries_;
  std::vector<Matrix> grams_;
  size_t rank_;
  double largest_ = 0, norm_squared_ = 0;
};

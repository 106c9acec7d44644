"""Every bound as a plain function of numbers. Logarithms are natural."""

from .betting import betting_bound, weighted_betting_bound
from .certificate import Certificate, CertificateWarning
from .dirichlet import dirichlet_bound
from .kl import binary_kl, binomial_bound, gaussian_kl, held_out_bound, kl_inverse, kl_moment
from .pac_bayes import (
    gibbs_hyper_posterior_bound,
    gibbs_log_moment,
    log_form_bound,
    mcallester_bound,
    meta_adaptation_bound,
    meta_testing_bound,
    mlap_bound,
    mlap_hyper_kl,
    mlap_kl_bound,
    monte_carlo_bounds,
    mr_maml_bound,
    pac_bayes_budget,
    pac_bayes_kl_bound,
    square_root_bound,
    task_kl_bound,
    task_linear_bound,
)
from .planning import tasks_needed
from .stability import (
    convex_stability,
    cross_entropy_range,
    error_from_scaled_loss,
    linear_constants,
    mlp_constants,
    nonconvex_sgd_stability,
    smooth_stability,
    stability_term,
)

__all__ = [
    "Certificate",
    "CertificateWarning",
    "betting_bound",
    "binary_kl",
    "binomial_bound",
    "convex_stability",
    "cross_entropy_range",
    "dirichlet_bound",
    "error_from_scaled_loss",
    "gaussian_kl",
    "gibbs_hyper_posterior_bound",
    "gibbs_log_moment",
    "held_out_bound",
    "kl_inverse",
    "kl_moment",
    "linear_constants",
    "log_form_bound",
    "mcallester_bound",
    "meta_adaptation_bound",
    "meta_testing_bound",
    "mlap_bound",
    "mlap_hyper_kl",
    "mlap_kl_bound",
    "mlp_constants",
    "monte_carlo_bounds",
    "mr_maml_bound",
    "nonconvex_sgd_stability",
    "pac_bayes_budget",
    "pac_bayes_kl_bound",
    "smooth_stability",
    "square_root_bound",
    "stability_term",
    "task_kl_bound",
    "task_linear_bound",
    "tasks_needed",
    "weighted_betting_bound",
]

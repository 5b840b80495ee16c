"""P, Q and the density from Arb's ball arithmetic: each value comes with a proof of its own accuracy."""

from flint import acb, arb, ctx

BITS = 70
NEGLIGIBLE = arb(2) ** -1200


def _weight(a, x):
    return (a * x.log() - x - a.lgamma()).exp()


def _lower_by_series(a, x):
    """Arb's own routine loses every bit for some large a. A geometric series bounds the rest of this one."""
    total, term, n = arb(0), arb(1), 0
    while not term < 2.0**-100:
        total, n = total + term, n + 1
        term *= x / (a + n)
    return (total + arb(0, (term / (1 - x / a)).upper())) * _weight(a, x) / a


def _by_library(a, x):
    if x < a:
        lower = x.gamma_lower(a, regularized=1) if a < 200 else _lower_by_series(a, x)
        return lower, 1 - lower
    bound = _weight(a, x) / (x - a)  # Q is below it for a ≥ 1
    upper = arb(0, bound.upper()) if a > 1 and bound < NEGLIGIBLE else x.gamma_upper(a, regularized=1)
    return 1 - upper, upper


def _by_integration(a, x):
    """Arb's own routine takes seconds for large a. This is its rigorous integrator on the definition."""
    sign = -1 if x < a else 1
    step = (x / (abs(x - a) + a.sqrt())).mid()
    end = (x + sign * 90 * step).mid()

    def integrand(s, analytic):
        shift = sign * s * step
        return ((a - 1) * (1 + shift / x).log(analytic=analytic) - shift).exp()

    def tamed(s, analytic):
        # On a wide ball the two terms above do not cancel. ln(1 + v) − v = −v²/2 · 2F1(1, 2; 3; −v) does.
        v = sign * s * step / x
        if s.rad() < 2.0**-60:
            return integrand(s, analytic)
        if not abs(v) < 0.5:
            return acb("nan")
        bound = (abs(v) ** 3).upper()
        rest = acb(arb(0, bound), arb(0, bound))
        return ((a - 1 - x) * v + (a - 1) * (rest - v * v / 2)).exp()

    body = acb.integral(tamed, 0, 90, rel_tol=2.0**-80, abs_tol=2.0**-80).real
    # The integrand is log-concave, so beyond the end it lies under its tangent exponential.
    beyond = integrand(acb(90), False).real / abs((a - 1) / end - 1) / step
    tail = (body + arb(0, 2 * beyond.upper())) * step * _weight(a, x) / x
    return (tail, 1 - tail) if x < a else (1 - tail, tail)


def truth(a, x):
    """Balls `(P, Q, density)`, each right to 70 bits or far below float64's range."""
    method = _by_integration if a > 4e4 and 0.5 < x / a < 2 else _by_library
    for precision in (256, 1400, 5000):
        with ctx.workprec(precision):
            balls = (*method(arb(a), arb(x)), _weight(arb(a), arb(x)) / x)
        if all(ball.rel_accuracy_bits() >= BITS or abs(ball) < 2 * NEGLIGIBLE for ball in balls):
            return balls
    raise AssertionError(f"Arb cannot settle a = {a!r}, x = {x!r}")


def distance(got, ball):
    with ctx.workprec(256):
        return float(abs(arb(got) - ball))

//! Numbers as they are written. They never pass through a double, which would lose digits.

use std::fmt::LowerExp;
use std::str::FromStr;

/// No double has more digits than this.
const LONGEST_DOUBLE: usize = 800;

/// `digits` times ten to the `exponent`. The digits neither begin nor end with a zero, so 0 has none.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Number {
    is_negative: bool,
    digits: String,
    exponent: i64,
}

impl Number {
    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let exponent = i64::from(exponent.parse::<i32>().ok()?);
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = [whole, fraction].concat();
        if all.is_empty() || !all.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let significant = all.trim_end_matches('0');
        if significant.is_empty() {
            return Some(Self::default());
        }
        Some(Self {
            is_negative: text.starts_with('-'),
            digits: significant.trim_start_matches('0').into(),
            exponent: exponent + whole.len() as i64 - significant.len() as i64,
        })
    }

    /// The digits before the point. It is below 0 where zeros follow the point.
    pub fn whole_digits(&self) -> i64 {
        self.digits.len() as i64 + self.exponent
    }

    /// The digits after the point.
    pub fn scale(&self) -> i64 {
        -self.exponent
    }

    pub fn fits(&self, precision: i64, scale: i64) -> bool {
        self.digits.is_empty() || (self.scale() <= scale && self.whole_digits() <= precision - scale)
    }

    /// The number times ten to the `scale`, if that is whole.
    pub fn scaled(&self, scale: i64) -> Option<i128> {
        if self.digits.is_empty() {
            return Some(0);
        }
        let factor = 10i128.checked_pow((self.exponent + scale).try_into().ok()?)?;
        let size = self.digits.parse::<i128>().ok()?.checked_mul(factor)?;
        Some(if self.is_negative { -size } else { size })
    }
}

/// The float that gives back every digit of `text`. So `0.1` is one, and `9007199254740993` is none.
pub(super) fn exact_float<F: FromStr + LowerExp>(text: &str) -> Option<F> {
    let written = Number::parse(text)?;
    let float: F = text.parse().ok()?;
    let is_same = |printed: String| Number::parse(&printed).as_ref() == Some(&written);
    let decimals = written.digits.len().clamp(1, LONGEST_DOUBLE) - 1;
    (is_same(format!("{float:e}")) || is_same(format!("{float:.decimals$e}"))).then_some(float)
}

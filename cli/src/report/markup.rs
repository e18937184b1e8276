//! HTML in which text stays text: markup comes only from literals, and every value is escaped.

use std::fmt::{self, Display};

use millpond_core::Bytes;

#[derive(Default)]
pub struct Markup(String);

/// As `format!`, but each argument must be [`Content`]. The literal passes through `concat!`, so
/// that it cannot capture a variable and bypass the escaping.
macro_rules! markup {
    ($template:literal $(, $value:expr)* $(,)?) => {
        $crate::report::markup::Markup::trusted(format!(
            concat!($template) $(, $crate::report::markup::Content::render(&$value))*
        ))
    };
}
pub(super) use markup;

impl Markup {
    /// For the macro, and for the project's own style sheet.
    pub fn trusted(html: String) -> Self {
        Self(html)
    }

    pub fn push(&mut self, more: Self) {
        self.0.push_str(&more.0);
    }

    pub fn into_string(self) -> String {
        self.0
    }
}

impl FromIterator<Markup> for Markup {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

/// A value that can be put in an element or in a quoted attribute.
pub trait Content {
    fn render(&self) -> impl Display;
}

impl Content for Markup {
    fn render(&self) -> impl Display {
        &self.0
    }
}

impl Content for &str {
    fn render(&self) -> impl Display {
        Escaped(self)
    }
}

impl Content for String {
    fn render(&self) -> impl Display {
        Escaped(self)
    }
}

impl Content for u64 {
    fn render(&self) -> impl Display {
        self
    }
}

impl Content for Bytes {
    fn render(&self) -> impl Display {
        self
    }
}

/// A coordinate, or a percentage.
impl Content for f64 {
    fn render(&self) -> impl Display {
        (self * 10.0).round() / 10.0
    }
}

struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            _ => character.fmt(f),
        })
    }
}

/// One entry of a chart's legend. `class` gives its colour.
pub fn key(class: &str, label: String) -> Markup {
    markup!(r#"<li><i class="{}"></i>{}</li>"#, class, label)
}

//! Parses an executable document, by the grammar of GraphQL's September 2025 edition.
//!
//! The tokens come from `apollo-parser`. Its syntax tree would add 90 KB more to the module, to hold
//! much that has no bearing on a price. What lies inside a list or an object value is only skipped.

use alloc::collections::BTreeMap;
use core::ops::Range;

use apollo_parser::{Lexer, TokenKind};

use super::document::{Document, Field, MAX_NESTING, Operation, PageArguments, Selection};
use super::page::Page;
use crate::prelude::*;
use crate::request::body::Unreadable::{self, MalformedQuery, QueryTooComplex};

/// The most fields and spreads in one query's text. It bounds the memory that a query takes.
const MAX_SELECTIONS: usize = 100_000;

pub(super) fn parse(query: &str) -> Result<Document<'_>, Unreadable> {
    let mut parser = Parser {
        lexer: Lexer::new(query),
        kind: TokenKind::Eof,
        text: "",
        fragment_numbers: BTreeMap::new(),
        document: Document::default(),
    };
    parser.advance()?;
    while parser.kind != TokenKind::Eof {
        parser.definition()?;
    }
    if parser.document.operations.is_empty() {
        return Err(MalformedQuery);
    }
    Ok(parser.document)
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    /// The kind and the text of the next token.
    kind: TokenKind,
    text: &'a str,
    fragment_numbers: BTreeMap<&'a str, usize>,
    document: Document<'a>,
}

enum Value<'a> {
    Variable(&'a str),
    Number(&'a str),
    String(&'a str),
    Null,
    Other,
}

impl Value<'_> {
    fn page(&self) -> Page {
        match self {
            Value::Number(number) => Page::of_number(number),
            Value::String(string) => Page::of_string(string.trim_matches('"')),
            Value::Null => Page::default(),
            Value::Variable(_) | Value::Other => Page::UNKNOWN,
        }
    }
}

impl<'a> Parser<'a> {
    /// Moves past the next token, and returns its text.
    fn advance(&mut self) -> Result<&'a str, Unreadable> {
        let passed = self.text;
        loop {
            let Some(Ok(token)) = self.lexer.next() else { return Err(MalformedQuery) };
            match token.kind() {
                // Older versions of graphql-java end a comment at these, and run what follows.
                TokenKind::Comment if token.data().contains(['\u{2028}', '\u{2029}']) => {
                    return Err(MalformedQuery);
                }
                TokenKind::Whitespace | TokenKind::Comment | TokenKind::Comma => {}
                kind => {
                    (self.kind, self.text) = (kind, token.data());
                    return Ok(passed);
                }
            }
        }
    }

    /// Moves past the next token if it is of this kind.
    fn accept(&mut self, kind: TokenKind) -> Result<bool, Unreadable> {
        if self.kind != kind {
            return Ok(false);
        }
        self.advance()?;
        Ok(true)
    }

    fn require(&mut self, kind: TokenKind) -> Result<&'a str, Unreadable> {
        if self.kind == kind { self.advance() } else { Err(MalformedQuery) }
    }

    fn definition(&mut self) -> Result<(), Unreadable> {
        self.description()?;
        if self.kind == TokenKind::LCurly {
            return self.operation(false);
        }
        match self.require(TokenKind::Name)? {
            "query" | "subscription" => self.operation(false),
            "mutation" => self.operation(true),
            "fragment" => self.fragment(),
            _ => Err(MalformedQuery),
        }
    }

    fn description(&mut self) -> Result<(), Unreadable> {
        self.accept(TokenKind::StringValue).map(drop)
    }

    fn operation(&mut self, is_mutation: bool) -> Result<(), Unreadable> {
        let name = if self.kind == TokenKind::Name { Some(self.advance()?) } else { None };
        let mut defaults = Vec::new();
        if self.accept(TokenKind::LParen)? {
            while !self.accept(TokenKind::RParen)? {
                defaults.push(self.variable_definition()?);
            }
        }
        self.directives()?;
        let selections = self.selection_set(1)?;
        self.document.operations.push(Operation { name, is_mutation, defaults, selections });
        Ok(())
    }

    fn variable_definition(&mut self) -> Result<(usize, Page), Unreadable> {
        self.description()?;
        self.require(TokenKind::Dollar)?;
        let name = self.require(TokenKind::Name)?;
        self.require(TokenKind::Colon)?;
        self.variable_type()?;
        let default = if self.accept(TokenKind::Eq)? { self.value()? } else { Value::Null };
        self.directives()?;
        Ok((number_of(name, &mut self.document.variables), default.page()))
    }

    fn variable_type(&mut self) -> Result<(), Unreadable> {
        let mut lists = 0_usize;
        while self.accept(TokenKind::LBracket)? {
            lists += 1;
        }
        self.require(TokenKind::Name)?;
        self.accept(TokenKind::Bang)?;
        for _ in 0..lists {
            self.require(TokenKind::RBracket)?;
            self.accept(TokenKind::Bang)?;
        }
        Ok(())
    }

    fn fragment(&mut self) -> Result<(), Unreadable> {
        let number = self.fragment_name()?;
        if self.require(TokenKind::Name)? != "on" {
            return Err(MalformedQuery);
        }
        self.require(TokenKind::Name)?;
        self.directives()?;
        let selections = self.selection_set(1)?;
        match self.document.fragments.get_mut(number) {
            Some(undefined @ None) => *undefined = Some(selections),
            _ => return Err(Unreadable::UnknownFragment),
        }
        Ok(())
    }

    fn fragment_name(&mut self) -> Result<usize, Unreadable> {
        let number = number_of(self.require(TokenKind::Name)?, &mut self.fragment_numbers);
        self.document.fragments.resize(self.fragment_numbers.len(), None);
        Ok(number)
    }

    fn selection_set(&mut self, nesting: usize) -> Result<Range<usize>, Unreadable> {
        if nesting > MAX_NESTING {
            return Err(QueryTooComplex);
        }
        let start = self.document.selections.len();
        self.require(TokenKind::LCurly)?;
        loop {
            if self.accept(TokenKind::Spread)? {
                self.spread(nesting)?;
            } else {
                self.field(nesting)?;
            }
            if self.document.selections.len() > MAX_SELECTIONS {
                return Err(QueryTooComplex);
            }
            if self.accept(TokenKind::RCurly)? {
                return Ok(start..self.document.selections.len());
            }
        }
    }

    fn spread(&mut self, nesting: usize) -> Result<(), Unreadable> {
        if self.kind == TokenKind::Name && self.text != "on" {
            let number = self.fragment_name()?;
            self.document.selections.push(Selection::Spread(number));
            return self.directives();
        }
        if self.accept(TokenKind::Name)? {
            self.require(TokenKind::Name)?;
        }
        self.directives()?;
        self.selection_set(nesting + 1).map(drop)
    }

    fn field(&mut self, nesting: usize) -> Result<(), Unreadable> {
        let (mut alias, mut name) = (None, self.require(TokenKind::Name)?);
        if self.accept(TokenKind::Colon)? {
            (alias, name) = (Some(name), self.require(TokenKind::Name)?);
        }
        let page = self.arguments()?;
        self.directives()?;

        let index = self.document.selections.len();
        self.document.selections.push(Selection::Field(Field {
            alias,
            name,
            page,
            descendants: 0,
        }));
        if self.kind == TokenKind::LCurly {
            let below = self.selection_set(nesting + 1)?;
            if let Some(Selection::Field(field)) = self.document.selections.get_mut(index) {
                field.descendants = below.len();
            }
        }
        Ok(())
    }

    /// Moves past any arguments, and returns those that set a page size.
    fn arguments(&mut self) -> Result<Option<Box<PageArguments>>, Unreadable> {
        if !self.accept(TokenKind::LParen)? {
            return Ok(None);
        }
        let mut found: Option<Box<PageArguments>> = None;
        while !self.accept(TokenKind::RParen)? {
            let name = self.require(TokenKind::Name)?;
            self.require(TokenKind::Colon)?;
            let value = self.value()?;
            if matches!(name, "first" | "last" | "limit") {
                let page = found.get_or_insert_default();
                match value {
                    Value::Variable(variable) => {
                        page.variables.push(number_of(variable, &mut self.document.variables));
                    }
                    literal => page.literals = page.literals.and(literal.page()),
                }
            }
        }
        Ok(found)
    }

    fn directives(&mut self) -> Result<(), Unreadable> {
        while self.accept(TokenKind::At)? {
            self.require(TokenKind::Name)?;
            self.arguments()?;
        }
        Ok(())
    }

    fn value(&mut self) -> Result<Value<'a>, Unreadable> {
        let kind = self.kind;
        let text = self.advance()?;
        match kind {
            TokenKind::Dollar => self.require(TokenKind::Name).map(Value::Variable),
            TokenKind::Int | TokenKind::Float => Ok(Value::Number(text)),
            TokenKind::StringValue => Ok(Value::String(text)),
            TokenKind::Name if text == "null" => Ok(Value::Null),
            TokenKind::Name => Ok(Value::Other),
            TokenKind::LBracket | TokenKind::LCurly => self.skip_nested().map(|()| Value::Other),
            _ => Err(MalformedQuery),
        }
    }

    /// Moves past the rest of a list or an object.
    fn skip_nested(&mut self) -> Result<(), Unreadable> {
        let mut open = 1_usize;
        while open > 0 {
            match self.kind {
                TokenKind::LBracket | TokenKind::LCurly => open += 1,
                TokenKind::RBracket | TokenKind::RCurly => open -= 1,
                TokenKind::LParen | TokenKind::RParen => return Err(MalformedQuery),
                _ => {}
            }
            self.advance()?;
        }
        Ok(())
    }
}

/// Numbers names as they first appear. The map is ordered, since a client could make hashes collide.
fn number_of<'a>(name: &'a str, numbers: &mut BTreeMap<&'a str, usize>) -> usize {
    let next = numbers.len();
    *numbers.entry(name).or_insert(next)
}
